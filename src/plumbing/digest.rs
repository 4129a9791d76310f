//! One hash of several texts.

use sha2::{Digest, Sha256};

/// Each part is preceded by its length, so that no two lists have the same bytes. Stored ids depend on this.
pub fn digest(parts: &[&str]) -> [u8; 32] {
    let hash = |hasher: Sha256, part: &&str| hasher.chain_update((part.len() as u64).to_be_bytes()).chain_update(part);
    parts.iter().fold(Sha256::new(), hash).finalize().into()
}
