//! Starting and stopping one server or agent. Nothing else in `cluster` touches a process.

use std::{
    fs, io,
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    time::Duration,
};

use forte_launcher::{
    node,
    resources::{SENT_VARIABLES, pass_on_limits},
    system::{open_descriptors, own_program_path, refused},
};
use rustix::process::Signal;

use super::{
    ClusterError,
    roster::{Member, Role},
};
use crate::{
    agent,
    error::{Error, Result},
    server,
};

/// What a member says before its log is open, or as it crashes.
const STDERR_FILE: &str = "stderr";

/// How long a member may take to stop before it is killed.
const STOP_GRACE: Duration = Duration::from_secs(10);

/// A member that has just been started.
pub struct Started {
    member: Member,
    process: Child,
}

impl Member {
    /// Its process id, if it is running.
    pub fn pid(&self) -> Result<Option<u32>> {
        Ok(self.home.holder()?.map(|pid| pid.as_raw_pid().unsigned_abs()))
    }

    /// Starts it in the background. Its settings, token included, go through a file.
    ///
    /// Unless it is `for_one_job`, it keeps the variables of this login from its ranks.
    pub fn start(self, for_one_job: bool) -> Result<Started> {
        self.home.create()?;
        let subcommand = match &self.role {
            Role::Server(settings) => {
                self.home.save(server::SETTINGS_FILE, settings).map(|()| "server")
            }
            Role::Agent(settings) => {
                self.home.save(agent::SETTINGS_FILE, settings).map(|()| "agent")
            }
        }?;
        let binary = own_program_path().map_err(Error::io("find this program"))?;
        let mut command = Command::new(binary);
        command.arg0("forte").arg(subcommand).arg(self.home.path()).current_dir("/");
        let is_login = std::env::var_os(SENT_VARIABLES).is_some_and(|sent| sent.is_empty());
        if is_login && !for_one_job {
            command.env_remove(SENT_VARIABLES);
        }
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(self.home.create_file(STDERR_FILE)?);
        let process = detach(pass_on_limits(&mut command))
            .spawn()
            .map_err(name_setsid)
            .map_err(Error::io(format!("start {}", self.name)))?;
        Ok(Started { member: self, process })
    }

    /// Stops it, if it is running. An agent's jobs are ended too.
    pub async fn stop(&self) -> Result<()> {
        self.home.evict(Signal::TERM, STOP_GRACE).await?;
        if let Role::Agent(_) = self.role {
            node::end_jobs(&self.home.join(agent::STATE_DIR)).await;
        }
        Ok(())
    }
}

impl Started {
    pub fn is(&self, member: &Member) -> bool {
        self.member.name == member.name
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// Blocks until it has exited.
    pub fn wait(mut self) {
        let _ = self.process.wait();
    }

    /// Fails, with its last words, if it has exited.
    pub fn check(&mut self) -> Result<(), ClusterError> {
        let Ok(Some(status)) = self.process.try_wait() else { return Ok(()) };
        let stderr = fs::read_to_string(self.member.home.join(STDERR_FILE)).unwrap_or_default();
        let said = match stderr.trim().trim_start_matches("forte: ") {
            "" => status.to_string(),
            said => said.to_owned(),
        };
        Err(ClusterError::Stopped { member: self.member.name.clone(), said })
    }
}

/// `execve` answers EACCES when it refuses a file, so any other refusal comes from [`detach`].
fn name_setsid(error: io::Error) -> io::Error {
    if error.raw_os_error() == Some(libc::EACCES) { error } else { refused("setsid")(error) }
}

/// Gives the process a session of its own, and none of the descriptors that this one inherited:
/// whoever waits for one of those to close would wait for as long as the cluster lives.
#[allow(unsafe_code, reason = "the standard library has no stable way to do either")]
fn detach(command: &mut Command) -> &mut Command {
    let inherited = open_descriptors();
    // SAFETY: between fork and exec the closure only makes system calls, and allocates nothing.
    unsafe {
        command.pre_exec(move || {
            for &fd in &inherited {
                libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
            }
            Ok(rustix::process::setsid().map(drop)?)
        })
    }
}
