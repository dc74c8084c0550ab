//! Ranks that are threads of one process.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use boxps::distributed::{Channel, Ranks, Transport};
use boxps::error::Result;
use boxps::runtime::buffer::Shared;

/// To and from each rank.
#[derive(Default)]
struct Wires(Vec<Sender<Vec<u32>>>, Mutex<Vec<Receiver<Vec<u32>>>>);

impl Transport for Wires {
    fn all_to_all(
        &self,
        _: Channel,
        what: &str,
        words: Vec<u32>,
        send_counts: &[usize],
        recv_counts: &[usize],
    ) -> Result<Shared<u32>> {
        let mut rest = &*words;
        let mut received = Vec::new();
        for (wire, &len) in self.0.iter().zip(send_counts) {
            wire.send(rest.split_off(..len).unwrap().to_vec()).unwrap();
        }
        for (wire, &len) in self.1.lock().unwrap().iter().zip(recv_counts) {
            let part = wire.recv_timeout(Duration::from_secs(60)).expect(what);
            assert_eq!(part.len(), len, "{what}");
            received.extend(part);
        }
        Ok(received.into())
    }

    fn sum(&self, what: &str, _: Vec<f64>) -> Result<Vec<f64>> {
        panic!("a reader has no use for a sum, as in {what}")
    }
}

/// What `work` gives on each of that many ranks.
pub fn on_ranks<T: Send>(count: usize, work: impl Fn(Ranks) -> T + Sync) -> Vec<T> {
    let mut wires: Vec<Wires> = (0..count).map(|_| Wires::default()).collect();
    for (from, to) in (0..count).flat_map(|from| (0..count).map(move |to| (from, to))) {
        let (sender, receiver) = channel();
        wires[from].0.push(sender);
        wires[to].1.get_mut().unwrap().push(receiver);
    }
    thread::scope(|scope| {
        let start = |(rank, wires)| {
            let ranks = Ranks::new(rank, count, Arc::<Wires>::new(wires));
            let work = &work;
            scope.spawn(move || work(ranks))
        };
        let running: Vec<_> = wires.into_iter().enumerate().map(start).collect();
        running.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}
