//! An identity provider for one test.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD as BASE64};
use ring::signature::{Ed25519KeyPair, KeyPair};
use serde_json::{Value, json};

use super::web::{FakeWeb, json_response};

pub struct SigningKey(Ed25519KeyPair);

impl SigningKey {
    pub fn new(seed: u8) -> Self {
        Self(Ed25519KeyPair::from_seed_unchecked(&[seed; 32]).unwrap())
    }

    /// A provider that publishes this key, after one of an unknown type. It also publishes it for another algorithm.
    pub async fn provider(&self) -> FakeWeb {
        let public = json!({ "kty": "OKP", "crv": "Ed25519", "kid": "k", "alg": "EdDSA", "x": BASE64.encode(self.0.public_key()) });
        let mut misnamed = public.clone();
        (misnamed["kid"], misnamed["alg"]) = ("for another algorithm".into(), "ES256".into());
        FakeWeb::start(move |seen| {
            let keys_url = format!("http://{}/keys", seen.header("host"));
            json_response(200, json!({ "jwks_uri": keys_url, "keys": [{ "kty": "odd" }, public, misnamed] }))
        })
        .await
    }

    pub fn token(&self, header: Value, claims: Value) -> String {
        let signed = [header, claims].map(|part| BASE64.encode(part.to_string())).join(".");
        format!("{signed}.{}", BASE64.encode(self.0.sign(signed.as_bytes())))
    }
}
