# shellcheck shell=bash disable=SC2034,SC2154
# The benchmark's step in compiled PyTorch.
beside_pytorch 8 --compile
target "Strata's speed over compiled PyTorch's" "$percent" at-least 120
