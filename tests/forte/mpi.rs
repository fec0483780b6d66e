//! Unmodified MPI programs, on every library that Forte supports.

mod applications;
mod dynamic;
mod mpi4py;
mod pmix;
mod start;
mod tuning;

use std::process::Command;

use crate::support::*;

/// Runs each of these checks, and those that every library passes, as a test of one library.
macro_rules! suite {
    ($name:ident, $mpi:ident, $needs:literal: $($module:ident::$check:ident),*) => {
        suite!(@all $name, $mpi, $needs:
            start::one_world_forms_standalone,
            start::one_world_forms_across_nodes,
            start::start_up_survives_the_loss_of_the_leader,
            start::ranks_know_their_program_and_the_universe,
            start::an_abort_ends_the_job_with_its_code,
            start::a_rank_that_exits_without_finalizing_fails_the_job,
            start::no_shared_memory_file_outlives_a_killed_job,
            dynamic::names_are_published_once_and_withdrawn
            $(, $module::$check)*
        );
    };
    (@all $name:ident, $mpi:ident, $needs:literal: $($module:ident::$check:ident),*) => {
        mod $name {
            $(
                #[test]
                #[ignore = $needs]
                fn $check() {
                    crate::mpi::$module::$check(crate::support::Mpi::$mpi);
                }
            )*
        }
    };
}

suite!(open_mpi, OpenMpi, "needs Open MPI":
    pmix::the_older_encoding_works_across_nodes,
    start::bound_ranks_know_what_hardware_they_share,
    start::ranks_know_their_command_line,
    dynamic::spawned_programs_form_a_child_job,
    dynamic::children_go_on_from_the_bookmark_unless_given_hosts,
    dynamic::a_spawn_that_cannot_start_is_an_error,
    dynamic::separate_jobs_connect_through_a_name_that_outlives_a_leader
);

// Debian builds MPICH 4 on UCX, where it has no dynamic processes.
suite!(mpich, Mpich, "needs MPICH": dynamic::sessions_form_groups_without_a_world);

mod conda {
    suite!(open_mpi, OpenMpi5, "needs conda-forge's Open MPI":
        pmix::the_older_encoding_works_across_nodes,
        start::bound_ranks_know_what_hardware_they_share,
        start::ranks_know_their_command_line,
        dynamic::spawned_programs_form_a_child_job,
        dynamic::children_go_on_from_the_bookmark_unless_given_hosts,
        dynamic::a_spawn_that_cannot_start_is_an_error,
        dynamic::separate_jobs_connect_through_a_name_that_outlives_a_leader,
        dynamic::sessions_form_groups_without_a_world
    );

    suite!(mpich, Mpich5, "needs conda-forge's MPICH":
        dynamic::spawned_programs_form_a_child_job,
        dynamic::children_go_on_from_the_bookmark_unless_given_hosts,
        dynamic::a_spawn_that_cannot_start_is_an_error,
        dynamic::separate_jobs_connect_through_a_name_that_outlives_a_leader,
        dynamic::sessions_form_groups_without_a_world
    );
}

/// `forte run OPTIONS mpi_scenarios ARGUMENTS`.
fn scenario(site: &Site, mpi: Mpi, options: &str, arguments: &str) -> Command {
    let program = mpi.build("tests/data/mpi_scenarios.c");
    site.run_mpi(&format!("{options} '{}' {arguments}", program.display()))
}
