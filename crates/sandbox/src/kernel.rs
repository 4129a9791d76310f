//! What the kernel says of processes and of this machine's memory.

use std::{
    fs::{self, File},
    io::Read,
    path::Path,
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};

/// The CPU time that a process has used.
pub fn cpu_time(pid: Pid) -> Option<Duration> {
    let mut clock = 0;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: each call writes only to the local that it is given.
    let read = unsafe {
        libc::clock_getcpuclockid(pid.as_raw_nonzero().get(), &raw mut clock) == 0
            && libc::clock_gettime(clock, &raw mut time) == 0
    };
    read.then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

#[derive(Clone, Copy, Default)]
pub struct Memory {
    pub resident: usize,
    /// The resident bytes that no file backs.
    pub anonymous: usize,
}

pub fn memory(pid: Pid) -> Option<Memory> {
    let mut buffer = [0; 160];
    let mut pages = read_start(pid, "statm", &mut buffer)?.split(' ').skip(1).map(str::parse::<usize>);
    let (resident, file_backed) = (pages.next()?.ok()?, pages.next()?.ok()?);
    let page = rustix::param::page_size();
    Some(Memory { resident: resident * page, anonymous: resident.saturating_sub(file_backed) * page })
}

pub fn is_runnable(pid: Pid) -> bool {
    let mut buffer = [0; 160];
    let after_name = read_start(pid, "stat", &mut buffer).and_then(|stat| stat.rsplit_once(") "));
    after_name.is_some_and(|(_, state)| state.starts_with('R'))
}

fn read_start<'a>(pid: Pid, file: &str, buffer: &'a mut [u8]) -> Option<&'a str> {
    let size = File::open(format!("/proc/{}/{file}", pid.as_raw_nonzero())).ok()?.read(buffer).ok()?;
    str::from_utf8(&buffer[..size]).ok()
}

/// The memory of this machine, or the tightest limit of the cgroups that this process is in.
pub fn available_memory() -> usize {
    let machine = rustix::system::sysinfo();
    let machine = (machine.totalram as usize).saturating_mul(machine.mem_unit as usize);
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_limit(Path::new("/sys/fs/cgroup"), &memberships).map_or(machine, |limit| limit.min(machine))
}

fn cgroup_limit(root: &Path, memberships: &str) -> Option<usize> {
    let limits = memberships.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        // Past `memory.high` the kernel throttles the whole group, which stalls every caller.
        let (mount, files): (_, &[_]) = match controllers {
            "" => (root.to_owned(), &["memory.max", "memory.high"]),
            "memory" => (root.join("memory"), &["memory.limit_in_bytes"]),
            _ => return None,
        };
        let paths = Path::new(group).ancestors().flat_map(|group| files.iter().map(|file| group.join(file)));
        paths.filter_map(|path| fs::read_to_string(mount.join(path)).ok()?.trim().parse().ok()).min()
    });
    limits.min()
}

/// Gives this thread a table of descriptors of its own, which holds only the standard three. The thread can then
/// open files even when the rest of the process has run out of descriptors. It needs Linux 5.9.
///
/// # Safety
/// From then on, the thread neither uses nor closes a descriptor that another thread opened.
pub unsafe fn leave_shared_descriptors() -> std::io::Result<()> {
    // SAFETY: the kernel closes the descriptors only in the new table, and the caller promises not to use them on this
    // thread.
    match unsafe { libc::syscall(libc::SYS_close_range, 3_u32, u32::MAX, libc::CLOSE_RANGE_UNSHARE) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}

/// Has the allocator give each large buffer back to the kernel when it is freed.
///
/// Left alone, glibc raises both thresholds to fit the largest buffer that it has seen. Each thread's heap then keeps up
/// to 64 MiB at its top, where [`release_free_memory`] does not reach, and cells would be ended to make room for that.
pub fn fix_allocator_thresholds() {
    // SAFETY: `mallopt` takes the allocator's lock and changes only its settings.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 2 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 << 20);
    }
}

/// Gives back to the kernel the memory that this process has freed.
pub fn release_free_memory() {
    // SAFETY: `malloc_trim` takes the allocator's locks and touches only free memory.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Lowers a process's priority to about a tenth of a normal CPU share, and lets a process that wakes up run before it.
/// `SCHED_IDLE` is not used, because it would starve the process whenever anything else on the machine is busy.
pub fn demote(pid: Pid) {
    const NICENESS: i32 = 10;
    // A failure leaves the process as it was.
    _ = rustix::process::setpriority_process(
        Some(pid),
        (rustix::process::getpriority_process(None).unwrap_or(0) + NICENESS).min(19),
    );
    // SAFETY: the call only reads its parameters.
    unsafe {
        libc::sched_setscheduler(
            pid.as_raw_nonzero().get(),
            libc::SCHED_BATCH,
            &libc::sched_param { sched_priority: 0 },
        )
    };
}

/// Only for a child of this process that has not been reaped.
pub(crate) fn kill(pid: Pid) {
    // Signalling an unreaped child of our own cannot fail.
    _ = kill_process(pid, Signal::KILL);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_enclosing_cgroup_counts() {
        let root = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("pod/memory.max", "1000\n"),
            ("pod/app/memory.max", "max\n"),
            ("pod/throttled/memory.high", "800\n"),
            ("memory/memory.limit_in_bytes", "700\n"),
        ] {
            let file = root.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, limit).unwrap();
        }
        assert_eq!(cgroup_limit(root.path(), "0::/pod/app\n"), Some(1000));
        assert_eq!(cgroup_limit(root.path(), "0::/pod/throttled\n"), Some(800));
        assert_eq!(cgroup_limit(root.path(), "4:memory:/not/mounted/here\n1:cpu:/\n"), Some(700));
        assert_eq!(cgroup_limit(root.path(), "0::/\n"), None);
    }
}
