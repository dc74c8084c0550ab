//! The JSON bodies of requests to a server.

use std::sync::Arc;

use boxps::input::{Format, ReadOptions, Request, RequestParser, Slot};
use serde_json::{Value, json};

use super::{Dice, Record, bits, key};

fn unpack(request: &Request) -> Vec<Record> {
    let prices = request.dense_floats(&["price".into()]).unwrap();
    let record = |number: usize| {
        let bags = request.bags().map(|bags| bags.keys[bags.span(number)].to_vec());
        bags.chain([bits(&prices[number..=number])]).collect()
    };
    (0..request.len()).map(record).collect()
}

pub fn request(bytes: &[u8]) {
    let dice = &mut Dice(bytes);
    let history = Slot { keep_last: Some(2), ..Slot::keys("history") };
    let slots = vec![Slot::keys("user"), history, Slot::dense_floats("price", 1)];
    let options = ReadOptions::new(Format::Table, slots);
    let parser = Arc::new(RequestParser::new(&options, &[], false).unwrap());

    let (user, hashed) = dice.id();
    let (instances, expected): (Vec<Value>, Vec<Record>) = dice
        .several(5, |dice| {
            let (ids, price) = (dice.several(4, Dice::integer), dice.float());
            let last = &ids[ids.len().saturating_sub(2)..];
            let keys = last.iter().map(|id| key("history", &id.to_string())).collect();
            let record = vec![vec![key("user", &hashed)], keys, bits(&[price])];
            (json!({"history": ids, "price": price, "other": [{}]}), record)
        })
        .into_iter()
        .unzip();
    let column = |name: &str| instances.iter().map(|one| one[name].clone()).collect::<Value>();
    let body = match dice.flag() {
        true => json!({"context": {"user": user}, "instances": instances}),
        false => json!({
            "context": {"USER": user},
            "inputs": {"history": column("history"), "price": column("price")},
        }),
    };
    let body = serde_json::to_vec(&body).unwrap();
    assert_eq!(unpack(&parser.parse_json(&body, 10).unwrap().0), expected);

    if let Ok((request, _)) = parser.parse_json(&dice.ruin(body), 10) {
        let records = unpack(&request);
        let half = records.len() / 2;
        assert_eq!(unpack(&request.slice(half..records.len()).unwrap()), records[half..]);
    }
}
