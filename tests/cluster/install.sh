#!/usr/bin/env bash
# Installs what the cluster tests need, where root and apt allow it. Elsewhere the tests skip, and say what is missing.
set -euo pipefail
[[ $EUID == 0 ]] && command -v apt-get >/dev/null || exit 0

missing=()
for package in slurmd slurmctld slurm-client openmpi-bin mpich iproute2 util-linux bsdutils; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
done
((${#missing[@]})) || exit 0

echo "Installing ${missing[*]}"
export DEBIAN_FRONTEND=noninteractive
apt-get update -qq
apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
