#!/bin/sh
# Reads one event a line, and answers each on stdout. It needs jq.
set -eu

while IFS= read -r event; do
  # Anything on stderr goes to crwatcher's log.
  if printf '%s\n' "$event" | jq -r '"\(.type) \(.object.metadata.name)"' >&2; then
    result=ok
  else
    result=retry
  fi
  printf '%s\n' "$event" | jq -c --arg result "$result" '{id, $result}'
done
