//! A turn on the host that holds it: its admission, its thread, its calls and its saves.

mod admission;
pub mod audit;
mod calls;
mod consents;
mod context;
mod driver;
mod life;
mod loading;
mod opener;
mod saver;
mod steers;

pub use self::{
    admission::Work,
    life::{Started, carry_on, rest, start},
};
