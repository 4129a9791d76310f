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
mod own_turn;
mod queue;
mod saver;
mod steers;

pub use self::{
    admission::Work,
    life::{carry_on, rest, start},
    own_turn::Started,
};
