package home

import (
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/checkpoint/spans"
	"github.com/lexfs/lexfs/internal/process"
)

const ranks, blockSize = 3, 8

// A world is a home with its storage and its job in memory. A file is a letter for each rank, which names the dump
// that the block is of.
type world struct {
	*Home
	t *testing.T

	mu       sync.Mutex
	files    map[string][]byte
	serial   uint64
	reports  []string
	exited   []process.ID
	gate     chan error // if there is one, publishing waits for its outcome from it
	statGate chan bool  // if there is one, the next stat waits on it before it returns
}

func newWorld(t *testing.T) *world {
	r, err := rules.Parse(fmt.Appendf(nil, "[[array]]\nblocks = \"{step}/{rank}\"\nfile = \"{step}\"\nglobal = [%d]\ngrid = [%[1]d]\nelement = %d\norder = \"c\"\nrank_order = \"c\"\n",
		ranks, blockSize), os.LookupEnv)
	if err != nil {
		t.Fatal(err)
	}
	w := &world{t: t, files: map[string][]byte{}}
	w.Home = New(r.Arrays, func(*rules.Array) Storage { return disk{w: w} }, w, zerolog.Nop())
	return w
}

func (w *world) locked(do func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	do()
}

func (w *world) Report(file string, cause error) {
	w.locked(func() { w.reports = append(w.reports, file+": "+cause.Error()) })
}

func (w *world) ReportIncomplete(file string, cause error) { w.Report(file, cause) }

func (w *world) Warn(text string) { w.t.Log(text) }

func (w *world) Running(_ int, id process.ID) (running bool) {
	w.locked(func() { running = !slices.Contains(w.exited, id) })
	return running
}

// disk has no headers, and no blocks to copy or describe.
type disk struct {
	Storage
	w *world
}

func (d disk) Stat(file string) (st unix.Stat_t, err error) {
	var gate chan bool
	d.w.locked(func() {
		if gate, d.w.statGate = d.w.statGate, nil; d.w.files[file] == nil {
			err = fs.ErrNotExist
		}
	})
	if gate != nil {
		<-gate
	}
	return unix.Stat_t{Mode: unix.S_IFREG | 0o644, Size: ranks * blockSize}, err
}

func (d disk) Create(file string, _ uint32) (Hidden, error) {
	h := &hiddenFile{w: d.w, final: file}
	d.w.locked(func() {
		d.w.serial++
		h.name = fmt.Sprint(".", d.w.serial)
		d.w.files[h.name] = []byte(strings.Repeat("-", ranks))
	})
	return h, nil
}

func (d disk) Remove(file string) error {
	d.w.locked(func() { delete(d.w.files, file) })
	return nil
}

func (d disk) Digits(string) int { return 0 }

func sums(dump byte) description.Sums {
	return description.Sums{{A: crc32.ChecksumIEEE([]byte{dump})}}
}

func (d disk) SumBlock(file string, _ bool, rank int64, _ spans.Set) (s description.Sums, _ error) {
	d.w.locked(func() { s = sums(d.w.files[file][rank]) })
	return s, nil
}

func (d disk) CopyBlock(from, to string, rank int64) error {
	d.w.locked(func() { d.w.files[to][rank] = d.w.files[from][rank] })
	return nil
}

type hiddenFile struct {
	w           *world
	name, final string
}

func (h *hiddenFile) Name() string   { return h.name }
func (h *hiddenFile) Path() string   { return h.name }
func (h *hiddenFile) Keep()          {}
func (h *hiddenFile) Discard() error { return disk{w: h.w}.Remove(h.name) }

func (h *hiddenFile) Publish(Dump) error {
	if h.w.gate != nil {
		if err := <-h.w.gate; err != nil {
			return err
		}
	}
	h.w.locked(func() {
		dump := h.w.files[h.name]
		if strings.Trim(string(dump), string(dump[:1])) != "" {
			h.w.t.Errorf("%s was published as %s", h.final, dump)
		}
		h.w.files[h.final] = dump
		delete(h.w.files, h.name)
	})
	return nil
}

func target(file string, rank int64) Target { return Target{Key{File: file}, rank} }

func ignore() {}

// An open is a block that a rank has registered for. Each rank has a node of its own.
type open struct {
	*world
	Target
	RegisterReply
	handle uint64
}

func (w *world) request(launch, file string, rank int64) (r RegisterRequest) {
	w.locked(func() { w.serial++; r.Handle = w.serial })
	r.Target, r.Truncate = target(file, rank), true
	r.Origin = Origin{Launch: launch, Line: []process.ID{{Pid: int(rank) + 1, Start: uint64(crc32.ChecksumIEEE([]byte(launch)))}}}
	return r
}

func (w *world) open(launch, file string, rank int64) open {
	r := w.request(launch, file, rank)
	reply, err := w.Register(int(rank), r, ignore)
	w.check(err)
	return open{w, r.Target, reply, r.Handle}
}

// write stores the first n bytes of a dump, and returns the sign-off that tells of them.
func (o open) write(dump byte, n int64) HandInRequest {
	o.locked(func() {
		if file := o.files[o.Hidden]; file != nil {
			file[o.Rank] = dump
		}
	})
	return HandInRequest{Target: o.Target, Handle: o.handle, Ticket: o.Ticket, Written: spans.Set{{0, n}}, Sums: sums(dump), Ending: Closed}
}

func (w *world) signOff(r HandInRequest) error { return w.HandIn(int(r.Rank), r, ignore) }

// dump has some ranks of a launch write whole blocks. Publishing goes on in the background.
func (w *world) dump(launch, file string, dump byte, ranks ...int64) {
	w.t.Helper()
	for _, rank := range ranks {
		w.check(w.signOff(w.open(launch, file, rank).write(dump, blockSize)))
	}
}

func (w *world) check(err error) {
	if w.t.Helper(); err != nil {
		w.t.Error(err)
	}
}

// wantFile takes "" for a file that does not exist.
func (w *world) wantFile(file, want string) {
	w.t.Helper()
	var got string
	if w.locked(func() { got = string(w.files[file]) }); got != want {
		w.t.Errorf("%s holds %q, want %q", file, got, want)
	}
}

// end finishes the job, which must have had one report for each text.
func (w *world) end(texts ...string) {
	w.t.Helper()
	if w.Finish(); !slices.EqualFunc(w.reports, texts, strings.Contains) {
		w.t.Errorf("the reports are %q, want %q", w.reports, texts)
	}
}
