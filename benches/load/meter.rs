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

/// Forgets the peak so far. At its start the server maps its whole program for a moment.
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
    let ticks = sum(read(server.pid, "stat").rsplit_once(") ").unwrap().1, 11, 4);
    // A live cell has often used less than a tick.
    let nanos: f64 = server.children("").into_iter().map(|pid| sum(&read(pid, "schedstat"), 0, 1)).sum();
    ticks * 1e3 / rustix::param::clock_ticks_per_second() as f64 + nanos / 1e6
}
