#!/usr/bin/env bash
# Unpacks Debian 13's Bochs 3.0, its libraries and a kernel into build/isa/trixie. Debian 12's Bochs has no bf16.
# The packages come from this machine's Debian mirror, through an apt with its own state, and none is installed.
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/isa/common.sh

trixie=$work/trixie
[[ ! -e $trixie/.ready ]] || exit 0

as_root apt-get update -qq
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
[[ $mirror ]] || fail "none of apt's sources is a Debian mirror"

apt=$trixie/apt
rm -rf "$trixie"
mkdir -p "$apt"/{lists,archives}/partial
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >"$apt/sources.list"
# The cleared settings are hooks into the system's own state, and indexes that only those hooks read.
cat >"$apt/apt.conf" <<END
Dir { State "$apt"; State::status "/dev/null"; Cache "$apt"; };
Dir::Etc { SourceList "$apt/sources.list"; SourceParts "/dev/null"; };
APT::Sandbox::User "$(id -un)";
#clear APT::Update;
#clear Acquire::IndexTargets::deb::DEP-11;
END

cd "$apt/archives"
apt-get -c "$apt/apt.conf" -qq update --error-on=any
apt-get -c "$apt/apt.conf" -qq install --download-only --no-install-recommends bochs bochs-term bochsbios vgabios
kernel=$(apt-cache -c "$apt/apt.conf" depends linux-image-cloud-amd64 | awk '$1 == "Depends:" { print $2 }')
apt-get -c "$apt/apt.conf" -qq download "$kernel"
for package in *.deb; do dpkg-deb --extract "$package" "$trixie"; done
rm -r "$apt"
touch "$trixie/.ready"
