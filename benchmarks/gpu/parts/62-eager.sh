# shellcheck shell=bash disable=SC2034,SC2154
# The benchmark's step in eager PyTorch.
beside_pytorch 4
