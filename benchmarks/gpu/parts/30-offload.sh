# shellcheck shell=bash disable=SC2034,SC2154
# State in host memory, for the largest model that also trains resident here.
if ((gpu_mebibytes > 70000 && host_gibibytes >= 64)); then
  model=qwen2.5-3b budget=12GiB
elif ((gpu_mebibytes > 39000 && host_gibibytes >= 36)); then
  model=qwen2.5-1.5b budget=8GiB
else
  model=qwen2.5-0.5b budget=6GiB
fi
offload $model host $budget

# A budget also costs recomputation. So both of these have the whole GPU, and the plan that suits them best.
train $model train.steps=4 offload.{parameters,gradients,optimizer}=host
offloaded_speed=$speed
train $model train.steps=4 offload.{parameters,gradients,optimizer}=device
figure "without a budget, $offloaded_speed tokens/s against $speed resident"
target "Host offloading's speed over the resident run's" $((100 * offloaded_speed / speed)) at-least 90
train $model train.steps=4 offload.{parameters,gradients,optimizer}=device optimizer.state=int8
figure "$speed tokens/s resident with 8-bit state"
