//! What a server and its children hold.

use std::fs;

use rustix::process::Pid;

use crate::support::Server;

fn kibibytes(pid: Pid, file: &str, key: &str) -> f64 {
    let text = fs::read_to_string(format!("/proc/{}/{file}", pid.as_raw_nonzero())).unwrap_or_default();
    text.lines().find_map(|line| line.strip_prefix(key)?.trim().strip_suffix(" kB")?.parse().ok()).unwrap_or_default()
}

/// PSS and page tables of the whole tree, in MiB.
pub fn memory(server: &Server) -> f64 {
    let tree = server.children("").into_iter().chain([server.pid]);
    tree.map(|pid| kibibytes(pid, "smaps_rollup", "Pss:") + kibibytes(pid, "status", "VmPTE:")).sum::<f64>() / 1024.0
}

/// Forgets the peak so far, so that the next reading leaves out the server's start.
pub fn reset_peak(server: &Server) {
    fs::write(format!("/proc/{}/clear_refs", server.pid.as_raw_nonzero()), "5").unwrap();
}

/// The most that the server's own process has held, in MiB.
pub fn server_peak(server: &Server) -> f64 {
    kibibytes(server.pid, "status", "VmHWM:") / 1024.0
}

pub fn holdings(server: &Server) -> String {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", server.pid.as_raw_nonzero())).unwrap().count();
    format!("{:.1} MiB, {descriptors} descriptors, {} child processes", memory(server), server.children("").len())
}

/// The CPU time of the whole tree, with the children that have been reaped.
pub fn cpu_millis(server: &Server) -> f64 {
    let read =
        |pid: Pid, file| fs::read_to_string(format!("/proc/{}/{file}", pid.as_raw_nonzero())).unwrap_or_default();
    let sum = |fields: &str, skip, take| {
        fields.split(' ').skip(skip).take(take).filter_map(|field| field.parse::<f64>().ok()).sum::<f64>()
    };
    let reaped_ticks = sum(read(server.pid, "stat").rsplit_once(") ").unwrap().1, 13, 2);
    // A live thread has often used less than a tick. Threads that have ended are counted only in ticks.
    let own_ticks = sum(read(server.pid, "stat").rsplit_once(") ").unwrap().1, 11, 2);
    let threads = fs::read_dir(format!("/proc/{}/task", server.pid.as_raw_nonzero())).unwrap();
    let schedstat = |thread: fs::DirEntry| fs::read_to_string(thread.path().join("schedstat")).unwrap_or_default();
    let own_nanos: f64 = threads.map(|thread| sum(&schedstat(thread.unwrap()), 0, 1)).sum();
    let cells_nanos: f64 = server.children("").into_iter().map(|pid| sum(&read(pid, "schedstat"), 0, 1)).sum();
    let tick = 1e3 / rustix::param::clock_ticks_per_second() as f64;
    (own_ticks * tick).max(own_nanos / 1e6) + reaped_ticks * tick + cells_nanos / 1e6
}
