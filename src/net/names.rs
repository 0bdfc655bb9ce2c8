//! Gives each host name a stand-in address, and answers a sandbox's DNS queries with those.
//!
//! A program connects to an address, but the policy lists names. The stand-in address tells which name the program
//! meant. No query leaves this machine, since the name in a query could itself carry data out.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use parking_lot::Mutex;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};
use tokio::net::UdpSocket;
use tokio::runtime::Handle;

use super::namespace::Side;
use crate::policy::network::Machine;

/// Where the resolver listens in a sandbox's own network.
pub(super) const RESOLVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(127, 0, 0, 53)), 53);
/// The stand-ins come from the end of a block that is reserved for benchmarks. Some VPN clients use its start.
const FIRST: Ipv4Addr = Ipv4Addr::new(198, 19, 128, 1);
/// Once this many names have an address, the oldest gives its address to the newest.
const MAX_NAMES: usize = 32_000;
const SECONDS_TO_LIVE: u32 = 60;

#[derive(Default)]
pub(super) struct Names(Mutex<Table>);

#[derive(Default)]
struct Table {
    by_number: Vec<String>,
    numbers: HashMap<String, usize>,
    given: usize,
}

impl Names {
    pub fn address_of(&self, name: &str) -> Ipv4Addr {
        let table = &mut *self.0.lock();
        let number = table.numbers.get(name).copied().unwrap_or_else(|| {
            let number = table.given % MAX_NAMES;
            table.given += 1;
            match table.by_number.get_mut(number) {
                Some(old) => drop(table.numbers.remove(&std::mem::replace(old, name.into()))),
                None => table.by_number.push(name.into()),
            }
            table.numbers.insert(name.into(), number);
            number
        });
        Ipv4Addr::from_bits(FIRST.to_bits() + number as u32)
    }

    /// Returns the name that `address` stands in for, or else the address itself.
    pub fn machine_at(&self, address: IpAddr) -> Machine {
        let IpAddr::V4(v4) = address else { return address.into() };
        let number = v4.to_bits().wrapping_sub(FIRST.to_bits()) as usize;
        self.0.lock().by_number.get(number).map_or(address.into(), |name| Machine::Name(name.clone()))
    }

    fn answer(&self, query: &[u8]) -> Option<Vec<u8>> {
        let query = Packet::parse(query).ok()?;
        let question = query.questions.first()?.clone();
        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        let address = match question.qname.to_string().parse() {
            Ok(Machine::Name(name)) if !name.ends_with(".localhost") => Some(self.address_of(&name)),
            Ok(Machine::Name(_) | Machine::Local) => Some(Ipv4Addr::LOCALHOST),
            _ => None,
        };
        match address {
            Some(address) if question.qtype == QTYPE::TYPE(TYPE::A) => {
                let data = RData::A(address.into());
                reply.answers.push(ResourceRecord::new(question.qname.clone(), CLASS::IN, SECONDS_TO_LIVE, data));
            }
            Some(_) => {}
            None => *reply.rcode_mut() = RCODE::NameError,
        }
        reply.questions.push(question);
        reply.build_bytes_vec_compressed().ok()
    }
}

/// Answers queries at [`RESOLVER`] for as long as `runtime` lasts.
pub(super) fn serve(runtime: &Handle, side: &Side, names: Arc<Names>) -> io::Result<()> {
    let _context = runtime.enter();
    let socket = side.datagram_socket()?;
    rustix::net::bind(&socket, &RESOLVER)?;
    let socket = UdpSocket::from_std(socket.into())?;
    runtime.spawn(async move {
        let mut query = [0; 1500];
        while let Ok((length, client)) = socket.recv_from(&mut query).await {
            if let Some(reply) = names.answer(&query[..length]) {
                let _ = socket.send_to(&reply, client).await;
            }
        }
    });
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_leads_back_to_its_name_even_after_a_flood_of_names() {
        let names = Names::default();
        let first = names.address_of("api.test");
        assert_eq!(names.address_of("api.test"), first);
        (0..MAX_NAMES + 5).for_each(|number| _ = names.address_of(&format!("n{number}.test")));
        let again = names.address_of("api.test");
        assert_eq!(names.machine_at(again.into()), Machine::Name("api.test".into()));
        assert_eq!(names.0.lock().numbers.len(), MAX_NAMES);
        assert_eq!(names.machine_at([192, 0, 2, 1].into()), Machine::Address([192, 0, 2, 1].into()));
    }
}
