//! Keeps a host name on the list from leading into a private network.
//!
//! Whoever controls a name can point it at any address. So a private address is reached only if it is on the list
//! itself.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::policy::network::Host;

/// The blocks that are not for the public internet, as a first address and a prefix length.
const PRIVATE_V4: [([u8; 4], u32); 13] = [
    ([0, 0, 0, 0], 8),
    ([10, 0, 0, 0], 8),
    ([100, 64, 0, 0], 10),
    ([127, 0, 0, 0], 8),
    ([169, 254, 0, 0], 16),
    ([172, 16, 0, 0], 12),
    ([192, 0, 0, 0], 24),
    ([192, 0, 2, 0], 24),
    ([192, 168, 0, 0], 16),
    ([198, 18, 0, 0], 15),
    ([198, 51, 100, 0], 24),
    ([203, 0, 113, 0], 24),
    // Multicast, reserved and broadcast.
    ([224, 0, 0, 0], 3),
];

/// Returns the first of a name's addresses that is private and not itself on the list.
pub(super) fn forbidden(resolved: &[SocketAddr], hosts: &[Host]) -> Option<SocketAddr> {
    let listed = |address: &SocketAddr| hosts.iter().any(|host| host.admits(&address.ip().into(), address.port()));
    resolved.iter().copied().find(|address| !is_public(address.ip()) && !listed(address))
}

fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => is_public_v4(address),
        IpAddr::V6(address) => is_public_v6(address),
    }
}

fn is_public_v4(address: Ipv4Addr) -> bool {
    !PRIVATE_V4.iter().any(|&(first, length)| (address.to_bits() ^ u32::from_be_bytes(first)) >> (32 - length) == 0)
}

fn is_public_v6(address: Ipv6Addr) -> bool {
    match address.segments() {
        // NAT64 and 6to4 carry an IPv4 address.
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
            is_public_v4(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)))
        }
        // These blocks are reserved for protocols such as Teredo, and for documentation.
        [0x2001, 0..0x200 | 0xdb8, ..] | [0x3fff, 0..0x1000, ..] => false,
        [first, ..] => (0x2000..0x4000).contains(&first),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn private_addresses_are_known_in_every_form() {
        let private = "0.0.0.0 10.1.2.3 100.64.0.0 100.127.255.255 127.9.9.9 169.254.0.7 172.16.0.0 172.31.255.255 \
                       192.168.1.1 198.19.0.1 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fec0::1 fd00::1 ff02::1 \
                       ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::169.254.0.7 64:ff9b:1::1 2002:c0a8:101:: 2001::1";
        for address in private.split(' ') {
            assert!(!is_public(address.parse().unwrap()), "{address}");
        }
        let public = "9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 223.255.255.255 \
                      2600::1 2001:200::1 ::ffff:11.0.0.1 64:ff9b::11.0.0.1";
        for address in public.split(' ') {
            assert!(is_public(address.parse().unwrap()), "{address}");
        }
    }

    #[test]
    fn one_private_answer_forbids_a_name_unless_that_address_is_listed() {
        let resolved = ["11.0.0.1:443", "10.0.0.5:443"].map(|address| address.parse().unwrap());
        assert_eq!(forbidden(&resolved[..1], &[]), None);
        assert_eq!(forbidden(&resolved, &[]), Some(resolved[1]));
        assert_eq!(forbidden(&resolved, &["10.0.0.5:5432".parse().unwrap()]), Some(resolved[1]));
        assert_eq!(forbidden(&resolved, &["10.0.0.5".parse().unwrap()]), None);
    }
}
