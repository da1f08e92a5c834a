# Build it alone, or from your project:
#   add_subdirectory(THIS_FOLDER)
#   target_link_libraries(your_program PRIVATE kime_plan)
cmake_minimum_required(VERSION 3.16)
project(kime_plan LANGUAGES C)

find_package(Threads REQUIRED)

# Static, unless BUILD_SHARED_LIBS is on. It opens libcuda.so.1 at the first load, so building needs no toolkit.
add_library(kime_plan
  src/binding.c
  src/code.c
  src/context.c
  src/describe.c
  src/driver.c
  src/enqueue.c
  src/errors.c
  src/faults.c
  src/json.c
  src/launcher.c
  src/plan.c
  src/plan_file.c
  src/sha256.c
  src/tables.c
  src/weights.c)
target_include_directories(kime_plan PUBLIC include)
target_link_libraries(kime_plan PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(kime_plan PROPERTIES
  C_STANDARD 11 C_STANDARD_REQUIRED ON C_EXTENSIONS OFF C_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  target_compile_options(kime_plan PRIVATE -O2)
endif()

if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  add_executable(kime_example example.c)
  target_link_libraries(kime_example PRIVATE kime_plan ${CMAKE_DL_LIBS})
  set_target_properties(kime_example PROPERTIES C_STANDARD 11)
endif()
