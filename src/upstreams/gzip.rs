//! Asks for gzip, and unpacks it. The HTTP client's own support stops in silence after the first of several members.

use std::io;

use async_compression::tokio::bufread::GzipDecoder;
use futures_util::{StreamExt, TryStreamExt, stream};
use hyper::{
    HeaderMap,
    header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH, HeaderValue, RANGE},
};
use reqwest::{Body, Response, ResponseBuilderExt};
use tokio::io::AsyncBufReadExt;
use tokio_util::io::{ReaderStream, StreamReader};

/// Only the first two can be unpacked. A body in one of the others fails, and so is never taken for the content.
const CODINGS: [&str; 5] = ["gzip", "x-gzip", "br", "deflate", "zstd"];
const CHUNK_BYTES: usize = 32 << 10;

pub fn ask_for(headers: &mut HeaderMap) {
    // A range of a packed body could not be unpacked.
    if !headers.contains_key(RANGE) {
        headers.entry(ACCEPT_ENCODING).or_insert(HeaderValue::from_static("gzip"));
    }
}

pub fn unpack(mut packed: Response) -> Response {
    let coding = packed.headers().get(CONTENT_ENCODING).map(HeaderValue::as_bytes).unwrap_or_default();
    if !CODINGS.iter().any(|known| known.as_bytes().eq_ignore_ascii_case(coding)) {
        return packed;
    }
    let mut head = hyper::Response::builder().status(packed.status()).url(packed.url().clone());
    if let Some(headers) = head.headers_mut() {
        *headers = std::mem::take(packed.headers_mut());
        headers.remove(CONTENT_ENCODING);
        headers.remove(CONTENT_LENGTH);
    }
    let mut reader = StreamReader::new(packed.bytes_stream().map_err(io::Error::other).boxed());
    let chunks = stream::once(async move {
        // An answer without a body, such as a 204, may name a coding all the same.
        if reader.fill_buf().await?.is_empty() {
            return io::Result::Ok(stream::empty().left_stream());
        }
        let mut decoder = GzipDecoder::new(reader);
        decoder.multiple_members(true);
        Ok(ReaderStream::with_capacity(decoder, CHUNK_BYTES).right_stream())
    });
    // The builder fails only on a value that it must parse, and it has been given none.
    head.body(Body::wrap_stream(chunks.try_flatten())).unwrap_or_default().into()
}
