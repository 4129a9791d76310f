//! What a new process says before it gets any script.

use serde::{Deserialize, Serialize};

/// The first frame of a process, written before it has seen any script.
#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    /// Absent if the fork failed.
    pub pid: Option<i32>,
    pub confinement: Result<Layers, String>,
    /// How much less anonymous memory it starts with than a zygote's first fork.
    pub sealed_bytes: usize,
}

/// The optional layers of confinement that are in force.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Layers {
    pub landlock: bool,
    pub seccomp: bool,
}
