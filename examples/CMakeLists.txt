cmake_minimum_required(VERSION 3.24)
project(foveal_examples LANGUAGES C CXX)

find_package(foveal REQUIRED)

add_executable(paged_decode_c paged_decode.c)
target_link_libraries(paged_decode_c PRIVATE foveal::attention)

add_executable(paged_decode_cpp paged_decode.cpp)
target_link_libraries(paged_decode_cpp PRIVATE foveal::attention)

add_executable(generate_c generate.c)
target_link_libraries(generate_c PRIVATE foveal::engine)

add_executable(generate_cpp generate.cpp)
target_link_libraries(generate_cpp PRIVATE foveal::engine)
