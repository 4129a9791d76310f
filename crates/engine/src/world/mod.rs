//! The one seam through which clocks, randomness and the host's answers enter the engine.
//!
//! A cell that can pause reports what it learns here, and learns the same again when it is replayed.

mod tape;
pub mod zone;

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use cellhost_frames::{Fact, Recording};
use rand::{Rng, SeedableRng, rngs::ChaCha20Rng};
use rquickjs::{Ctx, Object, Result};

use self::tape::Tape;
use crate::{define::define, place, roots};

struct World {
    began: Instant,
    /// Seeded on first use, which is after the fork.
    random: Option<Box<ChaCha20Rng>>,
    tape: Option<Box<Tape>>,
}

thread_local! {
    static WORLD: RefCell<World> = RefCell::new(World { began: Instant::now(), random: None, tape: None });
}

pub fn install(host: &Object<'_>) -> Result<()> {
    zone::load();
    begin(host.ctx(), None)?;
    host.set("defaultLocale", place::locale())?;
    define(host, "now", now)?;
    define(host, "elapsed", || elapsed().as_micros() as f64 / 1000.0)?;
    define(&host.ctx().globals().get("Math")?, "random", random)
}

pub fn begin(ctx: &Ctx<'_>, recording: Option<Box<Recording>>) -> Result<()> {
    let mut world = World { began: Instant::now(), random: None, tape: None };
    zone::set(recording.as_ref().and_then(|recording| place::zone_named(&recording.origin.place.zone)));
    if let Some(recording) = recording {
        let Recording { origin, facts } = *recording;
        roots::host(ctx)?.set("defaultLocale", origin.place.locale)?;
        world.random = Some(Box::new(ChaCha20Rng::from_seed(origin.seed)));
        world.tape = Some(Box::new(Tape::new(origin.began, facts)));
    }
    WORLD.set(world);
    Ok(())
}

pub fn add_facts(facts: Vec<Fact>) {
    with_tape(|tape| tape.add(facts));
}

/// Reports the readings of the clock that the server has not seen yet.
pub fn flush() {
    with_tape(Tape::flush);
}

/// The time since the cell began, for whatever the script can observe.
pub fn elapsed() -> Duration {
    with_tape(|tape| tape.read_clock(Duration::ZERO)).unwrap_or_else(elapsed_unseen)
}

/// The same time, for the host's own use.
pub fn elapsed_unseen() -> Duration {
    WORLD.with_borrow(|world| world.tape.as_ref().map_or_else(|| world.began.elapsed(), |tape| tape.peek_clock()))
}

/// An answer that another release of the host might give differently.
pub fn lookup(answer: impl FnOnce() -> String) -> String {
    with_tape(Tape::replay_lookup).flatten().unwrap_or_else(|| {
        let answer = answer();
        with_tape(|tape| tape.record_lookup(&answer));
        answer
    })
}

/// Notes that a limit refused the script something. A replay that is refused where it was not before then fails.
pub fn note_refusal() {
    const MARK: &str = "(limit)";
    with_tape(|tape| {
        if tape.replay_lookup().as_deref() != Some(MARK) {
            tape.record_lookup(MARK);
        }
    });
}

pub fn fill_random(bytes: &mut [u8]) {
    // Whole words, so that a stored run does not depend on how the crate treats a part of one.
    bytes.chunks_mut(8).for_each(|chunk| chunk.copy_from_slice(&random_word().to_le_bytes()[..chunk.len()]));
}

fn with_tape<R>(access: impl FnOnce(&mut Tape) -> R) -> Option<R> {
    WORLD.with_borrow_mut(|world| world.tape.as_deref_mut().map(access))
}

fn now() -> f64 {
    with_tape(Tape::read_date).unwrap_or_else(cellhost_frames::since_1970).as_millis() as f64
}

fn random() -> f64 {
    (random_word() >> (u64::BITS - f64::MANTISSA_DIGITS)) as f64 / (1_u64 << f64::MANTISSA_DIGITS) as f64
}

fn random_word() -> u64 {
    WORLD.with_borrow_mut(|world| {
        world.random.get_or_insert_with(|| Box::new(ChaCha20Rng::from_seed(seed()))).next_u64()
    })
}

fn seed() -> [u8; 32] {
    let mut seed = [0; 32];
    if rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty()) != Ok(seed.len()) {
        crate::channel::quit();
    }
    seed
}
