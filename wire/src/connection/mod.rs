//! One connection to one broker.
//!
//! A `Link` is the handle through which requests are sent. Its task owns a `Socket`, which frames requests
//! and responses, and logs in with `sasl`. `api` lists the requests and their versions.

mod api;
mod link;
mod sasl;
mod scram;
mod socket;

#[cfg(feature = "harness")]
pub(crate) use self::api::decode;
pub(crate) use self::api::{Api, Versions, by_topic, text};
pub(crate) use self::link::Link;
