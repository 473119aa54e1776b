#!/bin/sh
# Runs once for each event. The whole event is on stdin; its identity is in the environment.
set -eu

echo "$CRWATCHER_KIND $CRWATCHER_NAMESPACE/$CRWATCHER_NAME was $CRWATCHER_EVENT_TYPE"
