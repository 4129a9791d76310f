//! Whatever a cell's process writes is refused, or is a frame that can be written again.

#![no_main]

use bytes::BytesMut;
use cellhost_frames::{Decoded, Report, decode, encode};

const MAX_BYTES: usize = 1024;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut buffer = BytesMut::from(bytes);
    loop {
        match decode::<Report>(&mut buffer, MAX_BYTES) {
            Err(_) => return,
            Ok(Decoded::Missing(bytes)) => return assert!((1..=MAX_BYTES).contains(&bytes)),
            Ok(Decoded::Frame(report)) => {
                let mut again = Vec::new();
                encode(&report, &mut again).unwrap();
                let decoded = decode::<Report>(&mut again[..].into(), MAX_BYTES);
                assert!(matches!(decoded, Ok(Decoded::Frame(same)) if same == report));
            }
        }
    }
});
