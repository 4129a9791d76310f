//! Protobuf with small buffers, since most streams are idle for most of their lives.

use std::marker::PhantomData;

use prost::Message;
use tonic::{
    Status,
    codec::{BufferSettings, Codec, EncodeBuf, Encoder},
};
use tonic_prost::{ProstCodec, ProstDecoder, ProstEncoder};

use crate::plumbing::heavy;

const INITIAL_BYTES: usize = 512;
const BATCH_BYTES: usize = 32 << 10;

pub struct LeanCodec<Out, In>(PhantomData<(Out, In)>);

impl<Out, In> Default for LeanCodec<Out, In> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<Out: Message + 'static, In: Message + Default + 'static> Codec for LeanCodec<Out, In> {
    type Encode = Out;
    type Decode = In;
    type Encoder = ConsiderateEncoder<Out>;
    type Decoder = ProstDecoder<In>;

    fn encoder(&mut self) -> Self::Encoder {
        ConsiderateEncoder(ProstEncoder::new(BufferSettings::new(INITIAL_BYTES, BATCH_BYTES)))
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstCodec::<Out, In>::raw_decoder(BufferSettings::new(INITIAL_BYTES, BATCH_BYTES))
    }
}

/// Lets other tasks run while it encodes a large message.
pub struct ConsiderateEncoder<T>(ProstEncoder<T>);

impl<T: Message> Encoder for ConsiderateEncoder<T> {
    type Item = T;
    type Error = Status;

    fn encode(&mut self, message: T, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        heavy::run(message.encoded_len(), || self.0.encode(message, buffer))
    }

    fn buffer_settings(&self) -> BufferSettings {
        self.0.buffer_settings()
    }
}
