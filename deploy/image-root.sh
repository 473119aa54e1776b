#!/bin/sh
# Usage: image-root.sh BINARY DIR
# Puts all that the image holds in DIR/root, and the state directory, which gets another owner, in DIR/state.
set -eu
umask 022
binary=$1 root=$2/root

install -D -m 755 "$binary" "$root/usr/local/bin/crwatcher"
libraries=$(ldd "$binary" | grep -o '/[^ ]* (0x' | cut -d ' ' -f 1)
for library in $libraries; do
    install -D -m 755 "$library" "$root$library"
done
install -D -m 644 /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs/ca-certificates.crt"

echo 'crwatcher:x:65532:65532::/nonexistent:/sbin/nologin' >"$root/etc/passwd"
echo 'crwatcher:x:65532:' >"$root/etc/group"
echo 'hosts: files dns' >"$root/etc/nsswitch.conf"
mkdir -p "$root/etc/crwatcher" "$root/var/lib"
# Platforms that choose the user themselves put it in group 0.
install -d -m 770 "$2/state/crwatcher"
