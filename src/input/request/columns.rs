//! The names that a request may use. Several slots can read one column.

use std::collections::HashMap;

use crate::input::Slot;

pub struct Columns {
    pub names: Vec<String>,
    /// Those that read each.
    pub fields: Vec<Vec<usize>>,
    by_name: HashMap<String, usize>,
}

fn normalized(name: &str) -> String {
    // By way of capitals, ß equals ss, as in Python's casefold.
    name.trim().to_uppercase().to_lowercase()
}

impl Columns {
    pub fn of<'a>(slots: impl Iterator<Item = &'a Slot>) -> Self {
        let mut columns = Self { names: Vec::new(), fields: Vec::new(), by_name: HashMap::new() };
        for (field, slot) in slots.enumerate() {
            let name = slot.column.as_ref().unwrap_or(&slot.name);
            let column = *columns.by_name.entry(normalized(name)).or_insert(columns.names.len());
            if column == columns.names.len() {
                columns.names.push(name.clone());
                columns.fields.push(Vec::new());
            }
            columns.fields[column].push(field);
        }
        columns
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        self.by_name.get(name).or_else(|| self.by_name.get(&normalized(name))).copied()
    }
}
