//! The layers that confine a cell: Landlock, resource limits and a seccomp allow-list.

use std::{collections::BTreeMap, os::fd::RawFd, time::Duration};

use anyhow::Context;
use cellhost_frames::MIB;
use landlock::{ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetStatus, Scope};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

/// Denies all files, all TCP and all signals to this thread and its future children.
/// Returns whether the kernel has Landlock.
pub fn landlock() -> anyhow::Result<bool> {
    let abi = ABI::V6;
    let status = Ruleset::default()
        .handle_access(AccessFs::from_all(abi))?
        .handle_access(AccessNet::from_all(abi))?
        .scope(Scope::from_all(abi))?
        .create()?
        .restrict_self()?;
    Ok(status.ruleset != RulesetStatus::NotEnforced)
}

/// Sets the resource limits that the zygote shares with its cells. The server's monitor normally acts first. These
/// limits are the backstop if it is too slow.
pub fn limit_zygote(memory_bytes: usize) -> anyhow::Result<()> {
    // Besides its heap a process holds the program, its stack and frames in transit.
    let address_space = memory_bytes.saturating_mul(2).saturating_add(1024 * MIB);
    lower(Resource::As, address_space as u64)?;
    lower(Resource::Core, 0)?;
    lower(Resource::Nofile, 8)
}

/// Sets the resource limits that apply only to cells, because they would stop the zygote from doing its own work.
pub fn limit_cell(cpu_time: Duration) -> anyhow::Result<()> {
    lower(Resource::Cpu, cpu_time.as_secs().saturating_add(3))?;
    lower(Resource::Fsize, 0)?;
    lower(Resource::Nproc, 0)
}

fn lower(resource: Resource, wanted: u64) -> anyhow::Result<()> {
    let value = Some(getrlimit(resource).maximum.map_or(wanted, |maximum| maximum.min(wanted)));
    setrlimit(resource, Rlimit { current: value, maximum: value }).with_context(|| format!("limiting {resource:?}"))
}

/// A filter that leaves a process its socket, memory that is not executable, clocks and randomness.
/// Any other system call kills it.
pub fn seccomp_filter(socket: RawFd) -> anyhow::Result<BpfProgram> {
    compile(cell_rules(socket)?, SeccompAction::KillProcess)
}

/// A filter that allows a cell's system calls, plus those needed to fork and confine a cell.
///
/// The kernel evaluates a new filter for each system call that the earlier filters allow. With this filter already
/// installed, it evaluates a cell's own filter for a few calls instead of hundreds.
pub fn zygote_filter(socket: RawFd) -> anyhow::Result<BpfProgram> {
    let calls = [
        libc::SYS_clone,
        libc::SYS_close,
        libc::SYS_getpid,
        libc::SYS_getppid,
        libc::SYS_memfd_create,
        libc::SYS_prctl,
        libc::SYS_prlimit64,
        libc::SYS_recvmsg,
        libc::SYS_seccomp,
        libc::SYS_write,
    ];
    let mut rules = cell_rules(socket)?;
    rules.extend(calls.map(|call| (call, vec![])));
    compile(rules, SeccompAction::Errno(libc::EPERM as u32))
}

type Rules = BTreeMap<i64, Vec<SeccompRule>>;

fn cell_rules(socket: RawFd) -> anyhow::Result<Rules> {
    let only_if = |argument, operator, value| -> anyhow::Result<_> {
        let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, operator, value)?;
        Ok(vec![SeccompRule::new(vec![condition])?])
    };
    let on_socket = only_if(0, SeccompCmpOp::Eq, socket as u64)?;
    Ok(BTreeMap::from([
        (libc::SYS_read, on_socket.clone()),
        (libc::SYS_write, on_socket),
        (libc::SYS_mmap, only_if(2, SeccompCmpOp::MaskedEq(libc::PROT_EXEC as u64), 0)?),
        (libc::SYS_brk, vec![]),
        (libc::SYS_munmap, vec![]),
        (libc::SYS_mremap, vec![]),
        (libc::SYS_madvise, vec![]),
        (libc::SYS_getrandom, vec![]),
        (libc::SYS_clock_gettime, vec![]),
        (libc::SYS_gettimeofday, vec![]),
        (libc::SYS_exit_group, vec![]),
    ]))
}

fn compile(rules: Rules, otherwise: SeccompAction) -> anyhow::Result<BpfProgram> {
    let architecture = std::env::consts::ARCH.try_into()?;
    Ok(SeccompFilter::new(rules, otherwise, SeccompAction::Allow, architecture)?.try_into()?)
}

#[cfg(test)]
mod tests {
    use std::ptr::null_mut;

    use rustix::process::{Pid, WaitOptions, waitpid};

    use super::*;

    /// The signal, if any, that ends a process which runs `act` under the filter.
    fn fate(act: fn()) -> Option<i32> {
        let filters = [zygote_filter(0).unwrap(), seccomp_filter(0).unwrap()];
        // SAFETY: the child makes only system calls, so it needs no lock that another thread may hold.
        let pid = unsafe { libc::fork() };
        if pid == 0 {
            let confined = lower(Resource::Core, 0).is_ok()
                && filters.iter().all(|filter| seccompiler::apply_filter(filter).is_ok());
            act();
            // SAFETY: `_exit` runs no code of the parent's.
            unsafe { libc::_exit(i32::from(!confined)) };
        }
        let (_, status) = waitpid(Pid::from_raw(pid), WaitOptions::empty()).unwrap().unwrap();
        assert_ne!(status.exit_status(), Some(1), "the filter was not applied");
        status.terminating_signal()
    }

    fn map(protection: i32) {
        // SAFETY: a new anonymous mapping touches no existing memory.
        unsafe { libc::mmap(null_mut(), 4096, protection, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0) };
    }

    #[test]
    fn the_filter_allows_plain_memory() {
        assert_eq!(fate(|| map(libc::PROT_READ | libc::PROT_WRITE)), None);
    }

    #[test]
    fn the_filter_kills_whatever_reaches_outside() {
        use rustix::{fs, net};
        let acts: [fn(); 5] = [
            || drop(fs::open(c"/dev/null", fs::OFlags::RDONLY, fs::Mode::empty())),
            || drop(net::socket(net::AddressFamily::UNIX, net::SocketType::STREAM, None)),
            || _ = rustix::io::write(rustix::stdio::stderr(), b""),
            || _ = rustix::process::test_kill_current_process_group(),
            || map(libc::PROT_READ | libc::PROT_EXEC),
        ];
        for (index, act) in acts.into_iter().enumerate() {
            assert_eq!(fate(act), Some(libc::SIGSYS), "act {index}");
        }
    }

    #[test]
    fn landlock_hides_files_exactly_when_it_reports_so() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let path = file.path().to_owned();
        let confined = std::thread::spawn(|| (landlock().unwrap(), std::fs::read(path).is_err()));
        let (enforced, denied) = confined.join().unwrap();
        assert_eq!(enforced, denied);
    }
}
