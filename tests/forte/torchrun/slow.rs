//! Real PyTorch, on gloo over loopback.

mod conda {
    use std::{path::Path, process::Command, time::Duration};

    use crate::support::*;

    const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

    /// Importing PyTorch alone can take most of the usual limit on a busy machine.
    const LIMIT: Duration = Duration::from_secs(300);

    fn train(site: &Site, options: &str, arguments: &str) -> Command {
        let default = || Path::new(REPOSITORY).join("target/environments");
        let environments = std::env::var_os("TEST_ENVIRONMENTS").map_or_else(default, Into::into);
        let mut command = site.forte(&format!("torchrun {options}"));
        command.arg(Path::new(REPOSITORY).join("examples/train.py"));
        command.args(arguments.split_whitespace()).env("GLOO_SOCKET_IFNAME", "lo");
        command.env("PYTHON_EXEC", environments.join("pytorch/bin/python"));
        command
    }

    /// Requires that rank 0 began at these steps, took each step once, and learnt the line.
    #[track_caller]
    fn check(stdout: &str, starts: &[&str]) {
        let after = |prefix| stdout.lines().filter_map(move |line| line.strip_prefix(prefix));
        assert_eq!(after("2 workers start from step ").collect::<Vec<_>>(), starts, "{stdout}");
        let steps: Vec<u32> = after("saved step ").map(|step| step.parse().unwrap()).collect();
        assert_eq!(steps, Vec::from_iter((10..=200).step_by(10)));
        assert!(stdout.ends_with("y = 3.00 x + 1.00\n"), "{stdout}");
    }

    #[test]
    #[ignore = "needs PyTorch"]
    fn training_resumes_from_its_checkpoint_after_a_worker_is_killed() {
        let site = Site::standalone();
        let mut command = train(&site, "--nproc-per-node 2 --max-restarts 1", "--kill-at 55");
        let done = command.start().finish_within(LIMIT).ok().says("restarting job 1");
        check(&done.stdout, &["0", "50"]);
    }

    #[test]
    #[ignore = "needs PyTorch"]
    fn training_resumes_when_the_command_is_typed_on_every_node() {
        let site = Site::cluster(1, 1);
        let options = "--nnodes 2 --master-addr 127.0.0.1 --max-restarts 1 --node-rank";
        let nodes =
            [0, 1].map(|rank| train(&site, &format!("{options} {rank}"), "--kill-at 55").start());
        let [first, _] = nodes.map(|node| node.finish_within(LIMIT).ok());
        check(&first.stdout, &["0", "50"]);
    }

    #[test]
    #[ignore = "needs PyTorch"]
    fn training_does_not_notice_the_leader_dying() {
        let site = Site::cluster(2, 1);
        let leader = site.leader();
        let training = train(&site, "--nnodes 2 --max-restarts 1", "--pause 0.03").start();
        training.wait_for_stdout("saved step", 1);
        Site::kill(&leader);
        assert!(!training.stdout().contains("saved step 200"), "the training was over too soon");
        check(&training.finish_within(LIMIT).ok().stdout, &["0"]);
    }
}
