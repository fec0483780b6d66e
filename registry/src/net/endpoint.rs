//! Where a server listens.

use std::{
    fmt,
    net::{Ipv6Addr, SocketAddr},
    str::FromStr,
};

use serde::{Deserialize, Serialize};
use utoipa::{
    PartialSchema, ToSchema,
    openapi::{RefOr, Schema},
};

/// A server's address: `http://HOST:PORT` or `https://HOST:PORT`, with IPv6 hosts in brackets.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Endpoint {
    host: String,
    port: u16,
    tls: bool,
}

/// Text that is not an [`Endpoint`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not an endpoint: {problem}; write it like https://HOST:PORT")]
pub struct InvalidEndpoint {
    text: String,
    problem: &'static str,
}

impl Endpoint {
    /// `host` is a name or an address, without brackets.
    pub fn new(host: impl Into<String>, port: u16, tls: bool) -> Self {
        Self { host: host.into(), port, tls }
    }

    /// The endpoint of a bound socket.
    pub fn of(address: SocketAddr, tls: bool) -> Self {
        Self::new(address.ip().to_string(), address.port(), tls)
    }

    /// The name or address, without brackets.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The TCP port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Whether the scheme is `https`.
    pub fn is_tls(&self) -> bool {
        self.tls
    }

    /// `HOST:PORT`, as in an HTTP `Host` header.
    pub fn authority(&self) -> String {
        let Self { host, port, .. } = self;
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }

    fn parse(text: &str) -> Result<Self, &'static str> {
        let text = text.trim().to_ascii_lowercase();
        let (tls, rest) = match text.split_once("://") {
            Some(("http", rest)) => (false, rest),
            Some(("https", rest)) => (true, rest),
            _ => return Err("it starts with neither http:// nor https://"),
        };
        let (host, port) = rest.trim_end_matches('/').rsplit_once(':').ok_or("it has no port")?;
        let port = port.parse().map_err(|_| "it does not end in a port from 0 to 65535")?;
        let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(address) if address.parse::<Ipv6Addr>().is_ok() => address,
            None if is_host_name(host) => host,
            _ => return Err("its host is not a name, an IPv4 address or [an IPv6 address]"),
        };
        Ok(Self::new(host, port, tls))
    }
}

fn is_host_name(host: &str) -> bool {
    !host.is_empty()
        && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
}

impl FromStr for Endpoint {
    type Err = InvalidEndpoint;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::parse(text).map_err(|problem| InvalidEndpoint { text: text.to_owned(), problem })
    }
}

impl TryFrom<String> for Endpoint {
    type Error = InvalidEndpoint;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Endpoint> for String {
    fn from(endpoint: Endpoint) -> Self {
        endpoint.to_string()
    }
}

impl PartialSchema for Endpoint {
    fn schema() -> RefOr<Schema> {
        String::schema()
    }
}

impl ToSchema for Endpoint {}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", if self.tls { "https" } else { "http" }, self.authority())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoints_print_as_they_parse() {
        for text in ["http://127.0.0.1:80", "https://head-1.lab:7400", "https://[fd00::1]:1"] {
            assert_eq!(text.parse::<Endpoint>().unwrap().to_string(), text);
        }
        assert_eq!(" HTTP://[::1]:9/\r\n".parse(), Ok(Endpoint::new("::1", 9, false)));
    }

    #[test]
    fn anything_but_scheme_host_and_port_is_refused() {
        for text in
            ["", "a:1", "ftp://a:1", "http://a", "http://:1", "http://::1:1", "http://[::1]"]
        {
            assert!(text.parse::<Endpoint>().is_err(), "{text}");
        }
        for text in ["http://a:1/v1", "http://me@a:1", "http://a:65536", "http://a\r\nb:1"] {
            assert!(text.parse::<Endpoint>().is_err(), "{text}");
        }
    }
}
