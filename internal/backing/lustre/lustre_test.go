package lustre_test

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/backing/lustre"
	"github.com/lexfs/lexfs/layout"
)

const kib, mib, gib = 1 << 10, 1 << 20, 1 << 30

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// body is a v3 request.
func body(size, count int, pool string) []byte {
	b := make([]byte, 48)
	le.PutUint32(b, 0x0BD30BD0)
	le.PutUint32(b[4:], 1)
	le.PutUint32(b[24:], uint32(size))
	le.PutUint16(b[28:], uint16(count))
	le.PutUint16(b[30:], 0xFFFF)
	copy(b[32:], pool)
	return b
}

// newFake has 16 OSTs, a site's progressive default at its top, and a directory "user/run".
func newFake(t *testing.T) *fake {
	t.Helper()
	f := &fake{root: must(filepath.EvalSymlinks(t.TempDir())), osts: 16, pools: map[string]int{"capacity": 12, "performance": 4},
		layouts: map[uint64][]byte{}, direct: map[int]bool{}, locks: map[object][]lock{}, reached: map[object]bool{}, ledger: newLedger()}
	if err := os.MkdirAll(f.root+"/user/run", 0o700); err != nil {
		t.Fatal(err)
	}
	f.plant(".", lustre.Vector(t, "extending"))
	return f
}

func (f *fake) mount(t *testing.T, node int, s lustre.Striping) *backing.Dir {
	t.Helper()
	s.Extent = cmp.Or(s.Extent, 4*mib)
	d := must(backing.OpenDir(f.root+"/user", backing.Options{Kernel: client{fake: f, node: node}, Striping: s}))
	t.Cleanup(func() { d.Close() })
	return d
}

// summary gives a file's layout in the manner of `lfs getstripe`.
func (f *fake) summary(name string) string {
	var text []string
	for _, p := range split(f.layouts[stat(f.root+"/user/"+name).Ino]) {
		if p.flags&0x40 == 0 {
			text = append(text, fmt.Sprintf("%dK:%dx%dK/%s", p.start/kib, f.objects(p), p.size()/kib, p.pool()))
		}
	}
	return strings.Join(text, " ")
}

func create(t *testing.T, d *backing.Dir, name string, mode uint32) backing.File {
	t.Helper()
	file := must(d.Open(name, unix.O_RDWR|unix.O_CREAT|unix.O_EXCL, mode))
	t.Cleanup(func() { file.Close() })
	if _, err := file.WriteAt([]byte("x"), 0); err != nil {
		t.Fatal(err)
	}
	return file
}

func TestNewFiles(t *testing.T) {
	const site = "0K:1x256K/ 256K:1x1024K/performance 8192K:1x1024K/capacity 134217728K:8x1024K/capacity"
	const head = "0K:1x256K/ 256K:1x4096K/performance "
	const widening = head + "4096K:3x4096K/capacity 16384K:12x4096K/capacity "
	type flags = lustre.Striping
	own := func(f *fake) { f.plant("user/run", body(2*mib, 3, "")) }
	for name, c := range map[string]struct {
		flags    flags
		prepare  func(*fake)
		mode     uint32
		want     string
		warnings int
	}{
		"a stripe for each node": {flags: flags{Nodes: 8}, want: head + "4096K:8x4096K/capacity"},
		"more nodes than OSTs":   {flags: flags{Nodes: 128}, want: widening + "65536K:128x4096K/capacity"},
		"the cap":                {flags: flags{Nodes: 9000}, want: widening + "65536K:48x4096K/capacity 262144K:512x4096K/capacity"},
		"an odd extent":          {flags: flags{Nodes: 2, Extent: 100_000}, want: "0K:1x256K/ 256K:2x128K/capacity"},
		"all three flags":        {flags: flags{Nodes: 8, Count: 3, Size: 16 * mib, Pool: "p"}, want: "0K:1x256K/ 256K:1x16384K/p 16384K:3x16384K/p"},
		"small stripes":          {flags: flags{Nodes: 3, Size: mib}, want: "0K:1x256K/ 256K:1x1024K/performance 4096K:12x1024K/capacity"},
		"every OST":              {flags: flags{Nodes: 2, Count: -1}, want: head + "4096K:12x4096K/capacity"},
		"told to keep":           {flags: flags{Nodes: 8, Keep: true}, want: site},
		"one node":               {flags: flags{Nodes: 1}, want: site},
		"a read-only mode":       {flags: flags{Nodes: 8}, mode: 0o444, want: site},
		"the user's striping":    {flags: flags{Nodes: 8}, prepare: own, want: "0K:3x2048K/"},
		"a flag over the user's": {flags: flags{Nodes: 8, Count: 5}, prepare: own, want: "0K:1x4096K/ 4096K:5x4096K/"},
		"a mirrored default": {flags: flags{Nodes: 8}, want: "0K:1x1024K/ 0K:2x1024K/", prepare: func(f *fake) {
			f.plant(".", join(part{0, 0, math.MaxUint64, body(mib, 1, "")}, part{0, 0, math.MaxUint64, body(mib, 2, "")}))
		}},
		"no overstriping": {flags: flags{Nodes: 128}, prepare: func(f *fake) { f.noOverstriping = true },
			want: widening + "65536K:12x4096K/capacity"},
		"refused":  {flags: flags{Nodes: 8}, prepare: func(f *fake) { f.refuse = unix.EINVAL }, want: site, warnings: 1},
		"no quota": {flags: flags{Nodes: 8}, prepare: func(f *fake) { f.refuse = unix.EDQUOT }, want: site, warnings: 1},
		"an unknown default": {flags: flags{Nodes: 8}, want: "0K:2x1024K/", warnings: 1, prepare: func(f *fake) {
			compressed := body(mib, 2, "")
			compressed[5] = 8
			f.plant("user/run", compressed)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFake(t)
			if c.prepare != nil {
				c.prepare(f)
			}
			var log bytes.Buffer
			c.flags.Log = zerolog.New(&log)
			d := f.mount(t, 0, c.flags)
			for _, name := range []string{"run/a", "run/b"} {
				create(t, d, name, cmp.Or(c.mode, 0o600)).Components()
				if got := f.summary(name); got != c.want {
					t.Errorf("%s: got %s\nwant %s", name, got, c.want)
				}
			}
			if _, err := d.Open("run/a", unix.O_RDWR|unix.O_CREAT|unix.O_EXCL, 0o600); !errors.Is(err, unix.EEXIST) {
				t.Errorf("a second exclusive create: %v", err)
			}
			if got := strings.Count(log.String(), "\n"); got != c.warnings {
				t.Errorf("%d warnings:\n%s", got, &log)
			}
		})
	}
}

func TestExistingAndStateFilesAreLeftAlone(t *testing.T) {
	f := newFake(t)
	f.plant(".", body(mib, 2, ""))
	create(t, f.mount(t, 0, lustre.Striping{}), "old", 0o600)
	d := f.mount(t, 0, lustre.Striping{Nodes: 8})
	must(d.Open("old", unix.O_WRONLY|unix.O_CREAT|unix.O_TRUNC, 0o600)).Close()
	sub := must(d.Sub("run"))
	defer sub.Close()
	create(t, sub, "state", 0o600)
	for _, name := range []string{"old", "run/state"} {
		if got := f.summary(name); got != "0K:2x1024K/" {
			t.Errorf("%s: got %s", name, got)
		}
	}
}

func TestNodesThatRaceToCreateAgree(t *testing.T) {
	const nodes, files = 4, 50
	f := newFake(t)
	var wg sync.WaitGroup
	for node := range nodes {
		d := f.mount(t, node, lustre.Striping{Nodes: nodes})
		wg.Go(func() {
			for i := range files {
				file := must(d.Open(fmt.Sprint(i), unix.O_WRONLY|unix.O_CREAT, 0o600))
				want := []layout.Component{{End: 256 * kib}, {Start: 256 * kib, End: 4 * mib, StripeSize: 4 * mib, Count: 1},
					{Start: 4 * mib, End: math.MaxInt64, StripeSize: 4 * mib, Count: nodes}}
				if got := file.Components(); !slices.Equal(got, want) {
					t.Errorf("node %d, file %d: %+v", node, i, got)
				}
				file.Close()
			}
		})
	}
	wg.Wait()
}

func TestFakeMapsOffsetsAsLustreDoes(t *testing.T) {
	f := newFake(t)
	late := join(part{0, 0, 4 * mib, body(mib, 1, "")}, part{0, 4 * mib, math.MaxUint64, body(mib, 3, "")})
	for _, c := range []struct {
		layout     []byte
		x          uint64
		stripe, at int
	}{
		{lustre.Vector(t, "plain"), 1048575, 0, 1048575}, {lustre.Vector(t, "plain"), 5242897, 1, 2097169},
		{lustre.Vector(t, "overstriped"), 104857600, 2, 20971520}, {lustre.Vector(t, "overstriped"), 5385486337, 1, 1342177281},
		{lustre.Vector(t, "progressive"), 262144, 0, 262144}, {lustre.Vector(t, "extending"), 137438953471, 0, 137438953471},
		{lustre.Vector(t, "extending"), 137450487813, 3, 17180917765}, {late, 4194304, 1, 1048576}, {late, 6291456, 0, 2097152},
	} {
		if o, at, _ := f.locate(c.layout, c.x); o.stripe != c.stripe || at != uint64(c.at) {
			t.Errorf("offset %d: stripe %d at %d, want %d at %d", c.x, o.stripe, at, c.stripe, c.at)
		}
	}
}

// flush has each extent's owner lock what it would write, at the file's start and round 128 GiB.
func (f *fake) flush(name string, p layout.Placement) (conflicts, owners int) {
	f.conflicts, f.locks = 0, map[object][]lock{}
	seen := map[int]bool{}
	for _, from := range []int64{0, 128*gib/p.Extent - 100} {
		for extent := from; extent < from+200; extent++ {
			seen[p.Owner(extent)] = true
			f.write(p.Owner(extent), stat(f.root+"/user/"+name).Ino, uint64(extent*p.Extent), uint64(p.Extent), p.Direct(extent))
		}
	}
	return f.conflicts, len(seen)
}

func TestStripedHasNoConflicts(t *testing.T) {
	f := newFake(t)
	file := create(t, f.mount(t, 0, lustre.Striping{}), "file", 0o600)
	for _, name := range []string{"plain", "overstriped", "progressive", "extending", "request"} {
		f.plant("user/file", lustre.Vector(t, name))
		for _, nodes := range []int{2, 3, 4, 7, 16} {
			for _, extent := range []int64{256 * kib, mib, 3 * mib, 4 * mib, 20 * mib} {
				p := layout.Striped(extent, nodes, nodes-1, file.Components())
				for _, p.Extent = range []int64{p.Extent, extent} { // the second, if memory is too short to round up
					if conflicts, owners := f.flush("file", p); conflicts != 0 || owners < 2 || p.Owner(0) != nodes-1 {
						t.Errorf("%s, %d nodes, extent %d: %d conflicts, %d owners", name, nodes, p.Extent, conflicts, owners)
					}
				}
			}
		}
		if conflicts, _ := f.flush("file", layout.Striped(4*mib, 7, 0, nil)); conflicts < 300 {
			t.Errorf("%s: dealing 400 extents round gave only %d conflicts", name, conflicts)
		}
	}
}

func TestRandomLayoutsHaveNoConflicts(t *testing.T) {
	f := newFake(t)
	file := create(t, f.mount(t, 0, lustre.Striping{}), "file", 0o600)
	for seed := range uint64(150) {
		r := rand.New(rand.NewPCG(seed, 0))
		parts := make([]part, 1+r.IntN(4))
		var end uint64
		for i := range parts {
			size := uint64(256 * kib * []int{1, 2, 3, 4, 16}[r.IntN(5)])
			parts[i] = part{0, end, (end/size + 1 + r.Uint64N(24)) * size, body(int(size), 1+r.IntN(24), []string{"", "", "performance"}[r.IntN(3)])}
			end = parts[i].end
		}
		parts[len(parts)-1].end = math.MaxUint64
		f.plant("user/file", f.instantiate(join(parts...)))
		p := layout.Striped(256*kib<<r.IntN(4), 2+r.IntN(4), r.IntN(2), file.Components())
		if conflicts, _ := f.flush("file", p); conflicts != 0 {
			t.Errorf("seed %d: %d conflicts under %+v", seed, conflicts, p)
		}
	}
}

func TestOwnLayoutNeedsNoDirectWrites(t *testing.T) {
	for _, s := range []lustre.Striping{{Nodes: 2}, {Nodes: 7}, {Nodes: 128}, {Nodes: 200}, {Nodes: 100, Size: mib}, {Nodes: 5, Size: mib}, {Nodes: 5, Size: 16 * mib}} {
		f := newFake(t)
		p := layout.Striped(4*mib, s.Nodes, 1, create(t, f.mount(t, 0, s), "file", 0o600).Components())
		if conflicts, owners := f.flush("file", p); conflicts != 0 || owners != s.Nodes || p.Extent != max(4*mib, s.Size) {
			t.Errorf("%+v: %d conflicts, %d owners, extent %d", s, conflicts, owners, p.Extent)
		}
		for extent := range int64(300) {
			if p.Direct(extent) {
				t.Fatalf("%+v: extent %d is direct", s, extent)
			}
		}
	}
}

func TestDirectWritesAreAlignedOrBuffered(t *testing.T) {
	want := must(unix.Mmap(-1, 0, 300*kib, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE))
	defer func() { _ = unix.Munmap(want) }()
	must(rand.NewChaCha8([32]byte{}).Read(want[100:]))
	want[0] = 'x'
	for refused, direct := range map[bool]int{false: 192 * kib, true: 0} {
		f := newFake(t)
		f.noDirect = refused
		n, err := create(t, f.mount(t, 0, lustre.Striping{}), "file", 0o600).WriteDirect(want[100:], 100)
		if err != nil || n != len(want)-100 || f.directBytes != direct || !bytes.Equal(must(os.ReadFile(f.root+"/user/file")), want) {
			t.Errorf("refused %v: wrote %d, %d of them direct: %v", refused, n, f.directBytes, err)
		}
	}
}

func TestDescribe(t *testing.T) {
	f := newFake(t)
	f.plant("user/run", body(mib, 2, ""))
	for _, c := range []struct {
		dir           string
		keep          bool
		found, advice string
	}{
		{"user", false, `new files get the metadata server up to 256 KiB, then 1 stripe of 4 MiB in pool "performance" up to 4 MiB, then 8 stripes of 4 MiB in pool "capacity"`, ""},
		{"user", true, "the metadata server up to 256 KiB", "only 1 stripe"},
		{"user/run", false, "16 OSTs; the directory's layout is 2 stripes of 1 MiB; new files keep it", "--stripe-count 8"},
	} {
		found, advice, err := lustre.DescribeDir(client{fake: f}, f.root+"/"+c.dir, lustre.Striping{Nodes: 8, Extent: 4 * mib, Keep: c.keep})
		if err != nil || !strings.Contains(found, c.found) || !strings.Contains(advice, c.advice) || (advice == "") != (c.advice == "") {
			t.Errorf("%s: %q, %q, %v", c.dir, found, advice, err)
		}
	}
	if _, _, err := lustre.Describe("/proc", lustre.Striping{}); !errors.Is(err, lustre.ErrNotLustre) {
		t.Errorf("/proc: %v", err)
	}
}
