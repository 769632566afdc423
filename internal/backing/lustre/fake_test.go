package lustre_test

import (
	"encoding/binary"
	"fmt"
	"math"
	"os"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing/lustre"
)

// fake makes a local directory answer as Lustre does. It shares no code with the package under test.
type fake struct {
	root           string
	osts           int
	pools          map[string]int
	noOverstriping bool       // as Lustre 2.12
	refuse         unix.Errno // the answer to every request for a layout
	noDirect       bool

	mu                     sync.Mutex
	layouts                map[uint64][]byte // of files and directories, by inode number
	direct                 map[int]bool
	locks                  map[object][]lock
	reached                map[object]bool // components, by their first stripe
	conflicts, directBytes int
	ledger
}

// A client is one node's kernel.
type client struct {
	lustre.Linux
	*fake
	node int
}

var le = binary.LittleEndian

func procPath(fd int) string { return fmt.Sprintf("/proc/self/fd/%d", fd) }

func stat(path string) (st unix.Stat_t) {
	if err := unix.Stat(path, &st); err != nil {
		panic(err)
	}
	return st
}

// plant gives a file its layout, or a directory its default, as `lfs setstripe` would.
func (f *fake) plant(name string, layout []byte) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.layouts[stat(f.root+"/"+name).Ino] = layout
}

func (f *fake) template(dir string) []byte {
	if own := f.layouts[stat(dir).Ino]; own != nil {
		return own
	}
	return f.layouts[stat(f.root).Ino]
}

func (c client) Fstatfs(fd int, st *unix.Statfs_t) error {
	err := unix.Fstatfs(fd, st)
	if path, _ := os.Readlink(procPath(fd)); strings.HasPrefix(path+"/", c.root+"/") {
		st.Type = 0x0BD00BD0
	}
	return err
}

func (c client) IoctlGetUint32(_ int, request uint) (uint32, error) {
	if request != 0x800866A8 {
		return 0, unix.ENOTTY
	}
	return uint32(c.osts), nil
}

// Ioctl is LL_IOC_LOV_SETSTRIPE.
func (c client) Ioctl(fd int, request uint, argument []byte) error {
	if request != 0x4008669A {
		return unix.ENOTTY
	}
	size := map[uint32]int{0x0BD10BD0: 32, 0x0BD30BD0: 48, 0x0BD60BD0: int(le.Uint32(argument[4:]))}[le.Uint32(argument)]
	return c.set(fd, argument[:size], unix.EEXIST)
}

func (c client) Openat(dir int, name string, flags int, mode uint32) (int, error) {
	const delay = 0x2100
	created := unix.Faccessat(dir, name, unix.F_OK, 0) != nil
	fd, err := unix.Openat(dir, name, flags&^(delay|unix.O_DIRECT), mode)
	if err != nil {
		return fd, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.direct[fd] = flags&unix.O_DIRECT != 0
	c.opened(fd, flags, created)
	if ino := stat(procPath(fd)).Ino; flags&unix.O_ACCMODE != unix.O_RDONLY && flags&delay != delay && c.layouts[ino] == nil {
		c.layouts[ino] = c.instantiate(c.template(procPath(dir)))
	}
	return fd, nil
}

func (c client) Getxattr(path, name string, into []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	st := stat(path)
	layout := c.layouts[st.Ino]
	if st.Mode&unix.S_IFMT == unix.S_IFDIR {
		layout = c.template(path)
		c.costs.mds++ // a file's layout comes with its open, but a directory's is asked for each time
	}
	if name != "lustre.lov" || layout == nil {
		return 0, unix.ENODATA
	}
	if len(into) == 0 {
		return len(layout), nil
	} else if len(layout) > len(into) {
		return 0, unix.ERANGE
	}
	return copy(into, layout), nil
}

func (c client) Fsetxattr(fd int, name string, value []byte, _ int) error {
	if name != "lustre.lov" {
		return unix.EINVAL
	}
	return c.set(fd, value, nil)
}

// set changes nothing, and returns taken, for a file that has a layout.
func (c client) set(fd int, request []byte, taken error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.costs.mds++
	st := stat(procPath(fd))
	switch isDir := st.Mode&unix.S_IFMT == unix.S_IFDIR; {
	case c.refuse != 0:
		return c.refuse
	case st.Mode&0o200 == 0:
		return unix.EACCES
	case !isDir && c.layouts[st.Ino] != nil:
		return taken
	case !c.valid(request):
		return unix.EINVAL
	case isDir && !composite(request) && le.Uint32(request[24:]) == 0 && le.Uint16(request[28:]) == 0:
		delete(c.layouts, st.Ino)
	case isDir:
		c.layouts[st.Ino] = slices.Clone(request)
	default:
		c.layouts[st.Ino] = c.instantiate(request)
	}
	return nil
}

func (c client) Pwrite(fd int, p []byte, off int64) (int, error) {
	if err := c.lockFor(fd, p, uint64(off)); err != nil {
		return 0, err
	}
	return unix.Pwrite(fd, p, off)
}

// A part is one component of a layout.
type part struct {
	flags      uint32
	start, end uint64
	body       []byte
}

func (p part) pattern() uint32 { return le.Uint32(p.body[4:]) }
func (p part) size() uint64    { return uint64(le.Uint32(p.body[24:])) }
func (p part) count() int      { return int(le.Uint16(p.body[28:])) }

func (p part) pool() string {
	if le.Uint32(p.body) == 0x0BD10BD0 {
		return ""
	}
	return unix.ByteSliceToString(p.body[32:48])
}

func composite(b []byte) bool { return le.Uint32(b) == 0x0BD60BD0 }

func split(b []byte) []part {
	if !composite(b) {
		return []part{{0, 0, math.MaxUint64, b}}
	}
	var parts []part
	for e := range slices.Chunk(b[32:32+48*int(le.Uint16(b[14:]))], 48) {
		parts = append(parts, part{le.Uint32(e[4:]), le.Uint64(e[8:]), le.Uint64(e[16:]), b[le.Uint32(e[24:]):][:le.Uint32(e[28:])]})
	}
	return parts
}

func join(parts ...part) []byte {
	b := make([]byte, 32+48*len(parts))
	for i, p := range parts {
		e := b[32+48*i:]
		le.PutUint32(e[4:], p.flags)
		le.PutUint64(e[8:], p.start)
		le.PutUint64(e[16:], p.end)
		le.PutUint32(e[24:], uint32(len(b)))
		le.PutUint32(e[28:], uint32(len(p.body)))
		b = append(b, p.body...)
	}
	le.PutUint32(b, 0x0BD60BD0)
	le.PutUint32(b[4:], uint32(len(b)))
	le.PutUint16(b[14:], uint16(len(parts)))
	return b
}

func (f *fake) valid(request []byte) bool {
	if len(request) < 32 || composite(request) && int(le.Uint32(request[4:])) != len(request) {
		return false
	}
	var end uint64
	for _, p := range split(request) {
		onMDT := p.pattern() == 0x100 && p.start == 0 && p.size() == p.end && p.count() == 0 && p.pool() == ""
		if p.flags != 0 || p.start != end || p.size()%(64<<10) != 0 || p.end != math.MaxUint64 && p.end%p.size() != 0 ||
			le.Uint16(p.body[30:]) != 0xFFFF || p.pattern() > 1 && !onMDT && (p.pattern() != 0x201 || f.noOverstriping) {
			return false
		}
		end = p.end
	}
	return end == math.MaxUint64
}

// objects is the count that the server grants.
func (f *fake) objects(p part) int {
	if p.pattern()&0x200 != 0 {
		return p.count()
	}
	if n, ok := f.pools[p.pool()]; ok {
		return max(min(p.count(), n), 1)
	}
	return max(min(p.count(), f.osts), 1)
}

// instantiate gives the first component its objects. The others wait for a write.
func (f *fake) instantiate(request []byte) []byte {
	parts := split(slices.Clone(request))
	p := &parts[0]
	if p.size() == 0 {
		le.PutUint32(p.body[24:], 1<<20)
	}
	if p.flags |= 0x10; p.pattern() != 0x100 {
		le.PutUint16(p.body[28:], uint16(f.objects(*p)))
		p.body = slices.Concat(p.body, make([]byte, 24*p.count()))
	}
	if !composite(request) {
		return p.body
	}
	return join(parts...)
}

type object struct {
	ino          uint64
	part, stripe int
}

type lock struct {
	node       int
	start, end uint64
}

// locate maps a file offset to its stripe object, and says how many bytes follow there.
func (f *fake) locate(layout []byte, x uint64) (o object, off, n uint64) {
	parts := split(layout)
	i := slices.IndexFunc(parts, func(p part) bool { return p.start <= x && x < p.end })
	end := parts[i].end
	if parts[i].flags&0x40 != 0 {
		i--
	}
	s, c := parts[i].size(), uint64(f.objects(parts[i]))
	return object{part: i, stripe: int(x / s % c)}, x/(s*c)*s + x%s, min(s-x%s, end-x)
}

func (c client) lockFor(fd int, p []byte, off uint64) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	ino, direct := stat(procPath(fd)).Ino, c.direct[fd]
	if c.layouts[ino] == nil {
		return unix.EBADF
	}
	if direct {
		if c.noDirect || (off|uint64(len(p))|uint64(uintptr(unsafe.Pointer(&p[0]))))%4096 != 0 {
			return unix.EINVAL
		}
		c.directBytes += len(p)
	}
	c.reach(ino, off, off+uint64(len(p)))
	c.write(c.node, ino, off, uint64(len(p)), direct)
	c.wrote(ino, off, uint64(len(p)))
	return nil
}

// reach makes the objects of the components that a write touches.
func (f *fake) reach(ino, start, end uint64) {
	for i, p := range split(f.layouts[ino]) {
		if p.start < end && start < p.end {
			f.reached[object{ino: ino, part: i}] = true
		}
	}
}

// write counts a conflict for each lock of another node that it revokes.
func (f *fake) write(node int, ino, off, n uint64, direct bool) {
	for end := off + n; off < end; {
		o, at, n := f.locate(f.layouts[ino], off)
		o.ino, n = ino, min(n, end-off)
		off += n
		want := lock{node, at, at + n}
		if slices.ContainsFunc(f.locks[o], func(l lock) bool { return l.node == node && l.start <= want.start && want.end <= l.end }) {
			continue
		}
		held := len(f.locks[o])
		f.locks[o] = slices.DeleteFunc(f.locks[o], func(l lock) bool { return l.node != node && l.start < want.end && want.start < l.end })
		f.conflicts += held - len(f.locks[o])
		if !direct { // the server's lock for a direct write is neither expanded nor kept
			f.locks[o] = append(f.locks[o], expand(want, f.locks[o]))
		}
	}
}

// expand grants the whole object to a node that has it to itself. Otherwise a lock grows only upwards,
// to the next one, and by at most 32 MiB where there are more than 32.
func expand(want lock, held []lock) lock {
	granted, others := lock{want.node, 0, math.MaxUint64}, 0
	for _, l := range held {
		if l.node != want.node {
			others++
			if granted.start = want.start; l.start >= want.end {
				granted.end = min(granted.end, l.start)
			}
		}
	}
	if others > 32 {
		granted.end = min(granted.end, max(want.end, want.start+32<<20))
	}
	return granted
}
