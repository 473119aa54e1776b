//! Rows in and out of redb's tables.

use std::{collections::HashSet, sync::Arc};

use redb::{
    Database, ReadOnlyTable, ReadTransaction, ReadableDatabase as _, ReadableTable as _, ReadableTableMetadata as _,
    Table, TableDefinition, TableError, TableHandle as _, WriteTransaction,
};
use serde::Serialize;

use super::{BacklogChanges, BacklogSnapshot, Changes, OverflowRow, Snapshot, Unspilled, name_tag};

type Bytes = &'static [u8];

const HEADERS: TableDefinition<&str, Bytes> = TableDefinition::new("watchers");

fn open<K: redb::Key>(transaction: &ReadTransaction, name: &str) -> anyhow::Result<Option<ReadOnlyTable<K, Bytes>>> {
    match transaction.open_table(TableDefinition::new(name)) {
        Err(TableError::TableDoesNotExist(_)) => Ok(None),
        table => Ok(Some(table?)),
    }
}

pub(super) fn load(database: &Database, watcher: &str) -> anyhow::Result<Option<Snapshot>> {
    let transaction = database.begin_read()?;
    let Some(headers) = open::<&str>(&transaction, HEADERS.name())? else { return Ok(None) };
    let Some(header) = headers.get(watcher)? else { return Ok(None) };
    let mut snapshot = Snapshot { header: postcard::from_bytes(header.value())?, ..Snapshot::default() };
    if let Some(objects) = open::<&str>(&transaction, &format!("objects/{watcher}"))? {
        snapshot.objects.reserve_exact(objects.len()? as usize);
        for row in objects.iter()? {
            let (key, row) = row?;
            snapshot.objects.push((key.value().into(), postcard::from_bytes(row.value())?));
        }
    }
    for table in transaction.list_tables()? {
        let [kind, owner, handler] = table.name().split('/').collect::<Vec<_>>()[..] else { continue };
        let Some(rows) = open::<u64>(&transaction, table.name())?.filter(|_| owner == watcher) else { continue };
        let backlog: &mut BacklogSnapshot = snapshot.backlogs.entry(handler.to_owned()).or_default();
        for row in rows.iter()? {
            let (seq, row) = row?;
            let mut last_seq = seq.value();
            if kind == "events" {
                backlog.events.push((last_seq, postcard::from_bytes(row.value())?));
            } else if let Some((seq, event)) = postcard::from_bytes::<OverflowRow>(row.value())?.pop() {
                *backlog.overflow.entry(name_tag(&event.key)).or_default() += 1;
                last_seq = seq;
            }
            backlog.next_seq = backlog.next_seq.max(last_seq + 1);
        }
    }
    Ok(Some(snapshot))
}

/// Adds the size of the rows that it removes to `freed`.
pub(super) fn commit(
    database: &Database,
    group: &[(Arc<str>, Changes)],
    freed: &mut usize,
) -> anyhow::Result<Vec<Unspilled>> {
    let transaction = database.begin_write()?;
    let mut results = Vec::new();
    for (watcher, changes) in group {
        if let Some(header) = &changes.header {
            transaction.open_table(HEADERS)?.insert(&**watcher, postcard::to_stdvec(header)?.as_slice())?;
        }
        if changes.complete || !changes.objects.is_empty() {
            let mut table =
                transaction.open_table::<&str, Bytes>(TableDefinition::new(&format!("objects/{watcher}")))?;
            if changes.complete {
                let listed: HashSet<_> = changes.objects.iter().map(|(key, _)| key.as_str()).collect();
                table.retain(|key, _| listed.contains(key))?;
            }
            *freed += write(
                &mut table,
                changes.objects.iter().map(|(key, row)| (key.as_str(), row.as_ref())),
                changes.complete,
            )?;
        }
        let backlog = |backlog| commit_backlog(&transaction, watcher, backlog, changes.complete, freed);
        results.push(changes.backlogs.iter().map(backlog).collect::<Result<_, _>>()?);
    }
    transaction.commit()?;
    Ok(results)
}

fn commit_backlog(
    transaction: &WriteTransaction,
    watcher: &str,
    changes: &BacklogChanges,
    complete: bool,
    freed: &mut usize,
) -> anyhow::Result<Vec<OverflowRow>> {
    let (mut unspilled, overflows) = (Vec::new(), changes.unspill > 0 || !changes.spill.is_empty());
    if !complete && !overflows && changes.events.is_empty() {
        return Ok(unspilled);
    }
    let open = |kind| {
        transaction.open_table::<u64, Bytes>(TableDefinition::new(&format!("{kind}/{watcher}/{}", changes.handler)))
    };
    let mut events = open("events")?;
    if complete {
        let listed: HashSet<_> = changes.events.iter().map(|(seq, _)| *seq).collect();
        events.retain(|seq, _| listed.contains(&seq))?;
    }
    *freed += write(&mut events, changes.events.iter().map(|(seq, row)| (*seq, row.as_ref())), complete)?;
    if overflows {
        let mut overflow = open("overflow")?;
        write(&mut overflow, changes.spill.iter().map(|row| (row[0].0, Some(row))), false)?;
        while unspilled.len() < changes.unspill {
            let Some((_, row)) = overflow.pop_first()? else { break };
            let row: OverflowRow = postcard::from_bytes(row.value())?;
            write(&mut events, row.iter().map(|(seq, event)| (*seq, Some(event))), false)?;
            unspilled.push(row);
        }
    }
    Ok(unspilled)
}

/// With `sparing`, rows that are already stored are left alone: a nearly full disk has no room for a second copy.
/// Returns the size of the rows that it removed.
fn write<'a, K: redb::Key + 'static, R: Serialize + 'a>(
    table: &mut Table<'_, K, Bytes>,
    rows: impl Iterator<Item = (K::SelfType<'a>, Option<&'a R>)>,
    sparing: bool,
) -> anyhow::Result<usize> {
    let (mut buffer, mut freed) = (Vec::new(), 0);
    for (key, row) in rows {
        let Some(row) = row else {
            freed += table.remove(&key)?.map_or(0, |row| row.value().len());
            continue;
        };
        buffer.clear();
        buffer = postcard::to_extend(row, buffer)?;
        if !sparing || table.get(&key)?.is_none_or(|stored| stored.value() != buffer) {
            table.insert(&key, buffer.as_slice())?;
        }
    }
    Ok(freed)
}

pub(super) fn retain(database: &Database, watchers: &[(Arc<str>, Vec<String>)]) -> anyhow::Result<Vec<String>> {
    let handlers_of =
        |name: &str| watchers.iter().find(|(watcher, _)| **watcher == *name).map(|(_, handlers)| handlers);
    let (transaction, mut gone) = (database.begin_write()?, Vec::new());
    for table in transaction.list_tables()?.collect::<Vec<_>>() {
        match table.name().split('/').collect::<Vec<_>>()[..] {
            ["objects", watcher] if handlers_of(watcher).is_none() => {
                transaction.open_table(HEADERS)?.remove(watcher)?;
                gone.push(format!("the objects of watcher `{watcher}`"));
            }
            [_, watcher, handler] if handlers_of(watcher).is_none_or(|all| all.iter().all(|name| name != handler)) => {
                let owed = transaction.open_table::<u64, Bytes>(TableDefinition::new(table.name()))?.len()?;
                gone.push(format!("{owed} undelivered events of handler `{handler}` of watcher `{watcher}`"));
            }
            _ => continue,
        }
        transaction.delete_table(table)?;
    }
    if !gone.is_empty() {
        transaction.commit()?;
    }
    Ok(gone)
}
