# cmake -B build -Dncnn_DIR=<ncnn>/lib/cmake/ncnn && cmake --build build
# For a board or the NDK, add its -DCMAKE_TOOLCHAIN_FILE. In a project, use add_subdirectory.
cmake_minimum_required(VERSION 3.18)
project(quantmodel LANGUAGES C CXX)
option(WITH_JNI "Build the library that the Java class loads" ${ANDROID})
if(NOT CMAKE_BUILD_TYPE AND CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE Release)
endif()

if(NOT TARGET ncnn)
  find_package(ncnn REQUIRED)
endif()

add_library(quantmodel STATIC cpp/model.cpp cpp/pixels.cpp cpp/results.cpp cpp/boxes.cpp)
target_compile_features(quantmodel PUBLIC cxx_std_17)
target_include_directories(quantmodel PUBLIC cpp)
target_link_libraries(quantmodel PUBLIC ncnn)
set_target_properties(quantmodel PROPERTIES POSITION_INDEPENDENT_CODE ON)

if(UNIX)
  add_executable(quantmodel_check cpp/check.cpp cpp/serve.cpp)
  target_link_libraries(quantmodel_check PRIVATE quantmodel)
  set_target_properties(quantmodel_check PROPERTIES OUTPUT_NAME check)
endif()

if(WITH_JNI)
  add_library(quantmodel_jni SHARED cpp/jni.cpp)
  target_link_libraries(quantmodel_jni PRIVATE quantmodel)
  if(NOT ANDROID) # The NDK has jni.h on its path.
    find_package(JNI QUIET)
    if(NOT JAVA_INCLUDE_PATH)
      message(FATAL_ERROR "There is no jni.h. Install a JDK, or set JAVA_HOME.")
    endif()
    target_include_directories(quantmodel_jni PRIVATE ${JAVA_INCLUDE_PATH} ${JAVA_INCLUDE_PATH2})
  endif()
endif()
