# A user's project, which knows only the installed Weftline.
cmake_minimum_required(VERSION 3.13)
project(hello C)

find_package(Weftline 99 QUIET)
if(Weftline_FOUND)
  message(FATAL_ERROR "Weftline ${Weftline_VERSION} passed for version 99")
endif()
find_package(Weftline 0.1 REQUIRED)

add_executable(hello hello.c)
target_link_libraries(hello Weftline::weftline)
if(NOT WIN32)
  add_executable(hello-static hello.c)
  target_link_libraries(hello-static Weftline::static)
endif()
