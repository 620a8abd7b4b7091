#!/usr/bin/env bash
# Runs the kernel tests on AVX-512: natively where the CPU has it, and elsewhere on a Skylake-X emulated by Bochs.
# QEMU has no AVX-512, and Bochs emulates only whole machines, so this boots Linux with the tests as its only files.
# The bf16 tile runs only natively.
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/isa/common.sh

export MIE_OPS_EXPECT_ISA=avx512 MIE_OPS_MAX_ISA=avx512
log=$work/avx512.log

[[ $(uname -m) == x86_64 ]] || fail "this needs an x86-64 machine"
if (($(grep -m1 '^flags' /proc/cpuinfo | grep -owE 'avx512(f|bw|dq|vl)' | wc -l) == 4)); then
  build_tests
  for isa in avx512 $(grep -qw avx512_bf16 /proc/cpuinfo && echo avx512bf16); do
    MIE_OPS_EXPECT_ISA=$isa MIE_OPS_MAX_ISA=$isa
    for binary in "${binaries[@]}"; do "$binary"; done | tee "$log"
    check_log "$log"
  done
  exit
fi

need_packages bochs bochs-term bochsbios vgabios isolinux syslinux-common xorriso cpio ncurses-base
if [[ ! -s $work/vmlinuz ]]; then
  # Unpacked and not installed, which would change how this machine boots.
  as_root apt-get update -qq
  package=$(apt-cache depends linux-image-cloud-amd64 | awk '$1 == "Depends:" { print $2 }')
  (cd "$work" && apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$package")
  dpkg-deb --fsys-tarfile "$work/$package"_*.deb | tar -xO --wildcards './boot/vmlinuz-*' >"$work/vmlinuz.part"
  mv "$work/vmlinuz.part" "$work/vmlinuz"
  rm "$work/$package"_*.deb
fi

# The binaries are linked dynamically, so the C library goes with them.
build_tests
# Bochs 2.7 rounds f16 ties away from zero, and la_preprocess is compared bit for bit. mie-simd tests its conversions.
test_options=(--color=never --skip=la_preprocess)
machine=$work/bochs
rm -rf "$machine"
mkdir -p "$machine"/{root/{proc,tests},disc/isolinux}
cc -O1 -Wall -Wextra -Werror -o "$machine/root/init" tests/isa/init.c
for binary in "${binaries[@]}"; do
  strip -o "$machine/root/tests/${binary##*/}" "$binary"
done
ldd "${binaries[@]}" | grep -oP '\s\K/\S+' | sort -u | xargs cp --dereference --parents --target-directory "$machine/root"

cp "$work/vmlinuz" "$machine/disc"
cp /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 "$machine/disc/isolinux"
(cd "$machine/root" && find . | cpio --quiet --create --format=newc) >"$machine/disc/initrd"
# Bochs 2.7 announces the cleared features, but Linux cannot use them there. The kernel hands NAME=value to init.
cat >"$machine/disc/isolinux/isolinux.cfg" <<END
default tests
label tests
  kernel /vmlinuz
  append initrd=/initrd console=ttyS0,115200 quiet mitigations=off cryptomgr.notests clearcpuid=xsaves,xsavec,pku,fsrm \
MIE_OPS_EXPECT_ISA=$MIE_OPS_EXPECT_ISA MIE_OPS_IN_BOCHS=1 MIE_OPS_TEST_CASES=${MIE_OPS_TEST_CASES:-12} \
-- ${test_options[*]}
END
xorriso -report_about sorry -as mkisofs -o "$machine/disc.iso" -b isolinux/isolinux.bin -no-emul-boot \
  -boot-load-size 4 -boot-info-table "$machine/disc" 2>"$machine/xorriso.log"

cat >"$machine/bochsrc" <<'END'
cpu: model=corei7_skylake_x, ips=50000000, reset_on_triple_fault=0
megs: 512
romimage: file=$BXSHARE/BIOS-bochs-latest, options=fastboot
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

# Bochs draws its screen on a second terminal, which it names, and stalls once that is full. `cat` ends when Bochs does.
drain_screen() {
  local line
  while read -r line; do
    [[ $line =~ connected\ to\ screen\ \"(/dev/pts/[0-9]+)\" ]] || continue
    stty --file "${BASH_REMATCH[1]}" raw -echo
    cat "${BASH_REMATCH[1]}" &>/dev/null &
  done
}

# Debian's build starts in its debugger, and wants a terminal. It reports the power-off as a failure.
printf 'continue\nquit\n' >"$machine/debugger"
echo "Booting Bochs; its console is $machine/serial.log"
(cd "$machine" && TERM=xterm timeout 900 script --quiet --command 'bochs -q -f bochsrc -rc debugger' /dev/null \
  </dev/null | tee screen.log | drain_screen) || true

[[ -s $machine/serial.log ]] || fail "Linux did not start; see $machine/bochs.log and screen.log"
tr -d '\r' <"$machine/serial.log" | tee "$log"
check_log "$log"
