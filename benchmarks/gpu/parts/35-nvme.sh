# shellcheck shell=bash disable=SC2034,SC2154
# State on the disk of the results folder.
offload qwen2.5-0.5b nvme 6GiB
figure "resident with the same plan: $speed tokens/s"
