package mpi

import (
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/jobtest"
)

const siteBytes = 576

// A lattice is a use of test/clients/lattice.c.
type lattice struct {
	way    string
	global [4]int64
	header int64
}

func (l lattice) bytes() int64 {
	return l.global[0] * l.global[1] * l.global[2] * l.global[3] * siteBytes
}

func (l lattice) dimensions() string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(l.global), "[]"), " ", ".")
}

func (l lattice) command(t *testing.T, s stack, dirs []string, verb, grid, path string) *exec.Cmd {
	t.Helper()
	ranks := 1
	for field := range strings.SplitSeq(grid, ".") {
		n, err := strconv.Atoi(field)
		must(t, err)
		ranks *= n
	}
	return s.command(t, ranks, dirs, l.arguments(s.compile(t, "lattice.c"), verb, grid, path)...)
}

func (l lattice) arguments(program, verb, grid, path string) []string {
	return []string{program, verb, l.way, l.dimensions(), grid, fmt.Sprint(siteBytes), fmt.Sprint(l.header), path}
}

func (l lattice) run(t *testing.T, s stack, dirs []string, verb, grid, path string) {
	t.Helper()
	succeed(t, jobtest.Spawn(t, l.command(t, s, dirs, verb, grid, path)).Wait())
}

// rightBytes returns how much of a part of the payload holds the words that lattice.c puts there.
//
//go:norace
func rightBytes(part []byte, at int64) (n int) {
	for ; n < len(part); n += 8 {
		if w := uint64((at+int64(n))/8+1) * 0x9E3779B97F4A7C15; binary.NativeEndian.Uint64(part[n:]) != w^w>>29 {
			break
		}
	}
	return n
}

// verify reads a file without lexfs. Nobody writes the header, so that is zeros.
func (l lattice) verify(t *testing.T, path string) {
	t.Helper()
	f, err := os.Open(path)
	must(t, err)
	defer f.Close()
	// The race detector would watch every byte of a buffer on the heap.
	chunk, err := unix.Mmap(-1, 0, 1<<20, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	must(t, err)
	defer func() { must(t, unix.Munmap(chunk)) }()
	header := chunk[:l.header]
	if _, err := io.ReadFull(f, header); err != nil || slices.ContainsFunc(header, func(b byte) bool { return b != 0 }) {
		t.Fatalf("the header is not zeros (%v)", err)
	}
	for at := int64(0); at < l.bytes(); at += int64(len(chunk)) {
		part := chunk[:min(l.bytes()-at, int64(len(chunk)))]
		_, err := io.ReadFull(f, part)
		must(t, err)
		if right := rightBytes(part, at); right < len(part) {
			t.Fatalf("%s is wrong at byte %d of the payload", path, at+int64(right))
		}
	}
	if n, _ := f.Read(chunk); n > 0 {
		t.Fatalf("%s is too long", path)
	}
}

// rules returns the flags that make ckpt.RANK the blocks of ckpt.lat.
func (l lattice) rules(t *testing.T, grid string) []string {
	path := filepath.Join(t.TempDir(), "rules.toml")
	must(t, os.WriteFile(path, fmt.Appendf(nil, `[[array]]
blocks = "ckpt.{rank}"
file = "ckpt.lat"
global = %q
grid = %q
element = %d
order = "fortran"
rank_order = "fortran"
`, l.dimensions(), grid, siteBytes), 0o644))
	return []string{"--rules", path}
}

// Each daemon has a GlusterFS client of its own, so their caches of the backing are as separate as real nodes'.
// It does not run in parallel: a rank that is starved for seconds lets another's fsync flush partial extents.
func TestLatticeOverGluster(t *testing.T) {
	jobtest.Need(t, "mpirun.openmpi")
	clients := jobtest.Gluster(t, 4)
	for name, test := range map[string]func(*testing.T, []string){
		"restart": restartOnAnotherGrid, "write-sizes": writeSizes, "memory": tenTimesTheMemory, "in-turn": ranksInTurn,
	} {
		var backing []string
		for _, client := range clients {
			backing = append(backing, filepath.Join(client, name))
		}
		must(t, os.Mkdir(backing[0], 0o755))
		t.Run(name, func(t *testing.T) { test(t, backing) })
		must(t, os.RemoveAll(backing[0]))
	}
}

func restartOnAnotherGrid(t *testing.T, backing []string) {
	blocks := lattice{way: "blocks", global: [4]int64{16, 10, 8, 25}}
	strided := lattice{way: "strided", global: blocks.global, header: 1237}
	for _, step := range []struct {
		verb, grid string
		nodes      int
	}{{"write", "2.2.1.1", 4}, {"read", "3.1.1.2", 3}} {
		job := jobtest.Start(t, jobtest.Options{Backing: backing[:step.nodes], Flags: blocks.rules(t, step.grid)})
		blocks.run(t, ompio, job.Mounts, step.verb, step.grid, "ckpt.@r")
		strided.run(t, ompio, job.Mounts, step.verb, step.grid, "strided.lat")
		job.Stop()
		if got, want := names(t, backing[3]), []string{"ckpt.lat", "ckpt.lat.json", "strided.lat"}; !slices.Equal(got, want) {
			t.Errorf("after the %s the backing holds %q, want %q", step.verb, got, want)
		}
	}
	blocks.verify(t, filepath.Join(backing[3], "ckpt.lat"))
	strided.verify(t, filepath.Join(backing[3], "strided.lat"))
}

func writeSizes(t *testing.T, backing []string) {
	jobtest.Need(t, "strace")
	const extent = 4 << 20
	l, traces := lattice{way: "strided", global: [4]int64{32, 16, 16, 16}, header: 1237}, t.TempDir() // runs of 4,608 bytes
	job := jobtest.Start(t, jobtest.Options{Backing: backing, Flags: []string{"--memory", "256MiB"}, Prepare: func(_ int, cmd *exec.Cmd) {
		traced := exec.Command("strace", slices.Concat([]string{"--seccomp-bpf", "-ff", "-y", "-s0", "-e", "trace=pwrite64,pwritev,pwritev2",
			"-o", filepath.Join(traces, "trace"), jobtest.PlainBinary(t)}, cmd.Args[1:])...)
		cmd.Path, cmd.Args = traced.Path, traced.Args
	}})
	l.run(t, ompio, job.Mounts, "write", "4.1.1.1", "strided.lat")
	job.Stop()
	l.verify(t, filepath.Join(backing[0], "strided.lat"))

	var all, large int64
	call := regexp.MustCompile(`(?m)/strided\.lat>, .*, \d+, (\d+)\) += (\d+)$`)
	for _, name := range names(t, traces) {
		for _, m := range call.FindAllStringSubmatch(string(content(t, traces, name)), -1) {
			offset, _ := strconv.ParseInt(m[1], 10, 64)
			n, _ := strconv.ParseInt(m[2], 10, 64)
			if all += n; n >= extent && offset%extent == 0 {
				large += n
			}
		}
	}
	if all < l.bytes() || all > l.bytes()*11/10 || large < all*9/10 {
		t.Errorf("a payload of %d bytes was stored by writing %d, of which %d in large aligned writes", l.bytes(), all, large)
	}
}

const memory = 32 << 20

// tenfold is a little over ten times the memory of a job of two nodes.
var tenfold = lattice{way: "blocks", global: [4]int64{32, 16, 16, 144}}

func smallJob(t *testing.T, backing []string) *jobtest.Job {
	flags := append(tenfold.rules(t, "4.1.1.1"), "--memory", fmt.Sprint(memory))
	return jobtest.Start(t, jobtest.Options{Backing: backing[:2], Flags: flags, Prepare: withoutRaceDetector(t)})
}

func tenTimesTheMemory(t *testing.T, backing []string) {
	job := smallJob(t, backing)
	tenfold.run(t, ompio, job.Mounts, "write", "4.1.1.1", "ckpt.@r")
	tenfold.run(t, ompio, job.Mounts, "read", "4.1.1.1", "ckpt.@r")
	stopWithinMemory(t, job)
	tenfold.verify(t, filepath.Join(backing[3], "ckpt.lat"))
}

func ranksInTurn(t *testing.T, backing []string) {
	blocks := t.TempDir()
	tenfold.run(t, ompio, []string{blocks}, "write", "4.1.1.1", "ckpt.@r")
	job := smallJob(t, backing)
	for rank, name := range names(t, blocks) {
		dd := exec.Command("dd", "bs=4M", "if="+filepath.Join(blocks, name), "of="+job.Path(rank%2, name))
		succeed(t, jobtest.Spawn(t, dd).Wait())
	}
	stopWithinMemory(t, job)
	tenfold.verify(t, filepath.Join(backing[3], "ckpt.lat"))
}

func stopWithinMemory(t *testing.T, job *jobtest.Job) {
	t.Helper()
	for node := range job.Mounts {
		var peak int64
		_, line, _ := strings.Cut(string(content(t, "/proc", fmt.Sprint(job.Pid(node)), "status")), "VmHWM:")
		_, err := fmt.Sscan(line, &peak)
		must(t, err)
		t.Logf("node %d peaked at %d MiB", node, peak>>10)
		if peak<<10 > memory+96<<20 {
			t.Errorf("node %d is more than 96 MiB over its budget", node)
		}
	}
	job.Stop()
}
