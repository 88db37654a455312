# A user's project, which finds an installed stowmem.
cmake_minimum_required(VERSION 3.16)
project(consumer LANGUAGES C CXX)
set(CMAKE_CXX_STANDARD 17)
find_package(stowmem 0.1 REQUIRED)

add_executable(shared main.cpp)
target_link_libraries(shared PRIVATE stowmem::stowmem)
add_executable(static main.cpp)
target_link_libraries(static PRIVATE stowmem::static)
