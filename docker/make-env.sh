#!/bin/sh
# Writes the secrets that compose.yaml needs: make-env.sh [FILE], by default .env beside compose.yaml.
set -eu
file=${1:-$(dirname "$0")/../.env}

if [ -e "$file" ] || [ -L "$file" ]; then
    echo "$file exists and was left alone: the database knows only the password in it." >&2
    exit 1
fi

settings=
for name in POSTGRES_PASSWORD BROKER_PASSWORD ADMIN_TOKEN WORKER_TOKEN; do
    secret=$(od -An -v -N32 -tx1 /dev/urandom | tr -d ' \n') # hex needs no escaping in a URL
    [ ${#secret} -eq 64 ] || exit 1
    settings="$settings $name=$secret"
done

umask 077
set -o noclobber
printf '%s\n' $settings >"$file"
echo "Wrote $file. Sign in with its ADMIN_TOKEN."
