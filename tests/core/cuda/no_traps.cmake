# Where a constexpr function reads a constant that only the host has, such as an array, nvcc says nothing and
# compiles a trap. The emulator runs such a kernel without complaint.
file(STRINGS ${PLUGIN} lines REGEX "\\.entry |[ \t]trap;")
if(NOT lines)
  message(FATAL_ERROR "${PLUGIN} has no PTX that can be read.")
endif()
foreach(line IN LISTS lines)
  if(NOT line MATCHES "entry")
    message(FATAL_ERROR "This kernel has a trap: ${kernel}")
  endif()
  set(kernel "${line}")
endforeach()
