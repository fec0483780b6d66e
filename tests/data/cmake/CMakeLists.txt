cmake_minimum_required(VERSION 3.16)
project(check C)
find_package(MPI REQUIRED)

add_executable(check ../mpi_check.c)
target_link_libraries(check MPI::MPI_C)

enable_testing()
foreach(ranks 1 3)
  add_test(
    NAME ranks_${ranks}
    COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks} ${MPIEXEC_PREFLAGS}
            $<TARGET_FILE:check> ${MPIEXEC_POSTFLAGS} ${ranks})
endforeach()
