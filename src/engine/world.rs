//! The one seam through which clocks and randomness enter the engine.

use std::{
    cell::RefCell,
    time::{Duration, Instant, SystemTime},
};

use rand::{RngExt, SeedableRng, rngs::ChaCha20Rng};
use rquickjs::{Object, Result};

use super::define;

struct World {
    began: Instant,
    /// Seeded on first use, which is after the fork.
    random: Option<Box<ChaCha20Rng>>,
}

thread_local! {
    static WORLD: RefCell<World> = RefCell::new(World { began: Instant::now(), random: None });
}

/// Has the C library read the time zone while it may still open files.
pub fn load_zone() {
    unsafe extern "C" {
        fn tzset();
    }
    // SAFETY: no other thread exists that could change the environment meanwhile.
    unsafe { tzset() };
}

pub fn begin() {
    WORLD.set(World { began: Instant::now(), random: None });
}

pub fn install(host: &Object<'_>) -> Result<()> {
    define(host, "now", now)?;
    define(&host.ctx().globals().get("Math")?, "random", random)
}

/// The time since the cell began.
pub fn elapsed() -> Duration {
    WORLD.with_borrow(|world| world.began.elapsed())
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as f64
}

fn random() -> f64 {
    WORLD.with_borrow_mut(|world| world.random.get_or_insert_with(|| Box::new(ChaCha20Rng::from_seed(seed()))).random())
}

fn seed() -> [u8; 32] {
    let mut seed = [0; 32];
    if rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty()) != Ok(seed.len()) {
        super::quit();
    }
    seed
}
