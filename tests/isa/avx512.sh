#!/usr/bin/env bash
# Runs the kernel tests on AVX-512, without and with bf16: natively where the CPU has the instruction set, and elsewhere
# on a Sapphire Rapids emulated by Bochs.
# QEMU has no AVX-512, and Bochs emulates only whole machines, so this boots Linux with the tests as its only files.
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/isa/common.sh

trixie=$work/trixie
machine=$work/bochs

cpu_has() {
  local flag
  for flag; do grep -qw "$flag" /proc/cpuinfo || return 1; done
}

make_disc() {
  local binary
  rm -rf "$machine"
  mkdir -p "$machine"/{root/{proc,tests},disc/isolinux}
  cc -O1 -Wall -Wextra -Werror -o "$machine/root/init" tests/isa/init.c
  for binary in "${binaries[@]}"; do
    strip -o "$machine/root/tests/${binary##*/}" "$binary"
  done
  # The binaries are linked dynamically, so the C library goes with them.
  ldd "${binaries[@]}" | grep -oP '\s\K/\S+' | sort -u | xargs cp --dereference --parents -t "$machine/root"

  cp "$trixie"/boot/vmlinuz-* "$machine/disc/vmlinuz"
  cp /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 "$machine/disc/isolinux"
  (cd "$machine/root" && find . | cpio --quiet --create --format=newc) >"$machine/disc/initrd"
  # Bochs announces AMX and five-level paging, but Linux does not boot there with either. A panic ends in a triple
  # fault, which stops Bochs. Linux hands NAME=value to init.
  cat >"$machine/disc/isolinux/isolinux.cfg" <<END
default tests
label tests
  kernel /vmlinuz
  append initrd=/initrd console=ttyS0,115200 quiet mitigations=off cryptomgr.notests \
clearcpuid=amx_tile no5lvl panic=-1 reboot=triple \
MIE_OPS_MAX_ISA=$MIE_OPS_MAX_ISA MIE_OPS_EXPECT_ISA=$MIE_OPS_EXPECT_ISA MIE_OPS_TEST_CASES=${MIE_OPS_TEST_CASES:-12}
END
  xorriso -report_about sorry -as mkisofs -o "$machine/disc.iso" -b isolinux/isolinux.bin -no-emul-boot \
    -boot-load-size 4 -boot-info-table "$machine/disc" 2>"$machine/xorriso.log"
}

# Bochs draws its screen on a second terminal, which it names, and stalls once that is full. `cat` ends when Bochs does.
drain_screen() {
  local line
  while read -r line; do
    [[ $line =~ connected\ to\ screen\ \"(/dev/pts/[0-9]+)\" ]] || continue
    stty --file "${BASH_REMATCH[1]}" raw -echo
    cat "${BASH_REMATCH[1]}" &>/dev/null &
  done
}

# Boots the disc, and prints what Linux wrote to its console.
boot() (
  cd "$machine"
  cat >bochsrc <<'END'
cpu: model=sapphire_rapids, ips=50000000, reset_on_triple_fault=0
megs: 512
romimage: file=$BXSHARE/BIOS-bochs-latest, options=fastboot
vgaromimage: file=$BXSHARE/VGABIOS-lgpl-latest
clock: sync=none
ata0-master: type=cdrom, path=disc.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=serial.log
display_library: term
sound: driver=dummy
speaker: enabled=0
log: bochs.log
panic: action=fatal
END
  # Bochs needs a newer C library than this machine may have, so it starts through the loader that came with it.
  local usr=../trixie/usr lib=../trixie/usr/lib/x86_64-linux-gnu
  local bochs="$lib/ld-linux-x86-64.so.2 --library-path $lib:$lib/pulseaudio $usr/bin/bochs-bin -q -f bochsrc"
  export BXSHARE=$usr/share/bochs LTDL_LIBRARY_PATH=$trixie/usr/lib/x86_64-linux-gnu/bochs/plugins TERM=xterm
  echo "Booting Bochs for $MIE_OPS_MAX_ISA; its console is $machine/serial.log" >&2
  # It wants a terminal, and reports the power-off as a failure.
  timeout 900 script --quiet --command "$bochs" /dev/null </dev/null | tee screen.log | drain_screen || true
  [[ -s serial.log ]] || fail "Linux did not start; see $machine/bochs.log and screen.log"
  tr -d '\r' <serial.log
)

# test_on ISA FLAG..: the flags are those of /proc/cpuinfo that a native run needs.
test_on() {
  local binary log=$work/$1.log
  export MIE_OPS_MAX_ISA=$1 MIE_OPS_EXPECT_ISA=$1
  if cpu_has "${@:2}"; then
    for binary in "${binaries[@]}"; do "$binary"; done | tee "$log"
  else
    need_packages isolinux syslinux-common xorriso cpio ncurses-base
    tests/isa/fetch_bochs.sh
    make_disc
    boot | tee "$log"
    grep -q 'ran AvxVnni' "$log" && grep -q 'ran Avx512Vnni' "$log" || fail "VNNI did not run; see $log"
  fi
  check_log "$log"
}

[[ $(uname -m) == x86_64 ]] || fail "this needs an x86-64 machine"
build_tests
test_on avx512 avx512{f,bw,dq,vl}
test_on avx512bf16 avx512{f,bw,dq,vl,_bf16}
