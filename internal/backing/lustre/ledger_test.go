package lustre_test

import (
	"maps"
	"slices"

	"golang.org/x/sys/unix"
)

// ledger is the fake's account of what calls cost, and of what a crash of the servers would lose.
type ledger struct {
	costs    costs
	handles  map[int]handle       // by descriptor
	readers  map[cached]bool      // the locks that glimpses left
	dirty    map[cached]bool      // pages that are only in a client's cache
	received map[object]bool      // the servers have written to these, and not committed
	known    map[inodeAt][]object // the objects in a client's copy of a layout
	changed  map[inodeAt]bool     // the client has changed the inode since it last synced it
	unborn   map[uint64]bool      // files whose creation is not committed
	lose     map[int]unix.Errno   // by node: how its next writing back fails
}

func newLedger() ledger {
	return ledger{handles: map[int]handle{}, readers: map[cached]bool{}, dirty: map[cached]bool{}, received: map[object]bool{},
		known: map[inodeAt][]object{}, changed: map[inodeAt]bool{}, unborn: map[uint64]bool{}, lose: map[int]unix.Errno{}}
}

// costs counts requests to the servers. Those to the MDS are lookups of a name, and the rest.
type costs struct{ lookups, mds, glimpses, syncs int }

type inodeAt struct {
	node int
	ino  uint64
}

type handle struct {
	inodeAt
	writes bool
}

type cached struct {
	node int
	object
}

// spent returns the costs since it was last called.
func (f *fake) spent() costs {
	f.mu.Lock()
	defer f.mu.Unlock()
	spent := f.costs
	f.costs = costs{}
	return spent
}

// dropLocks does what time does to locks that are not used.
func (f *fake) dropLocks() {
	f.mu.Lock()
	defer f.mu.Unlock()
	clear(f.locks)
	clear(f.readers)
}

// atRisk counts what is not durable.
func (f *fake) atRisk() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return len(f.dirty) + len(f.received) + len(f.unborn)
}

// allocated returns a file's objects on OSTs.
func (f *fake) allocated(ino uint64) (all []object) {
	if f.layouts[ino] == nil {
		return nil
	}
	for i, p := range split(f.layouts[ino]) {
		if p.pattern() != 0x100 && (i == 0 || f.reached[object{ino: ino, part: i}]) {
			for stripe := range f.objects(p) {
				all = append(all, object{ino, i, stripe})
			}
		}
	}
	return all
}

// opened charges for an open, unless the client has the file open in the same way and so reuses its handle.
func (c client) opened(fd, flags int, created bool) {
	st := stat(procPath(fd))
	delete(c.handles, fd)
	if flags&unix.O_PATH != 0 {
		if st.Mode&unix.S_IFMT != unix.S_IFDIR {
			c.costs.lookups++
		}
		return
	}
	h := handle{inodeAt{c.node, st.Ino}, flags&unix.O_ACCMODE != unix.O_RDONLY}
	maps.DeleteFunc(c.handles, func(fd int, h handle) bool { return unix.Fstat(fd, &st) != nil || st.Ino != h.ino })
	if !slices.Contains(slices.Collect(maps.Values(c.handles)), h) {
		c.costs.mds++
	}
	if c.handles[fd] = h; created {
		c.changed[h.inodeAt], c.unborn[h.ino] = true, true
	}
}

func (c client) wrote(ino, off, n uint64) {
	c.known[inodeAt{c.node, ino}] = c.allocated(ino)
	for end := off + n; off < end; off += n {
		var o object
		o, _, n = c.locate(c.layouts[ino], off)
		if o.ino = ino; split(c.layouts[ino])[o.part].pattern() != 0x100 {
			c.dirty[cached{c.node, o}] = true
			maps.DeleteFunc(c.readers, func(r cached, _ bool) bool { return r.object == o })
		}
	}
}

// Statx glimpses, for a size or a modification time, every object on which the client has no lock. It is given
// one on those that nobody is writing.
func (c client) Statx(dir int, name string, flags, mask int) (unix.Statx_t, error) {
	st, err := c.Linux.Statx(dir, name, flags, mask)
	c.mu.Lock()
	defer c.mu.Unlock()
	if name != "" {
		c.costs.lookups++
	}
	if err != nil || st.Mode&unix.S_IFMT != unix.S_IFREG || mask&(unix.STATX_SIZE|unix.STATX_BLOCKS|unix.STATX_MTIME) == 0 {
		return st, err
	}
	c.known[inodeAt{c.node, st.Ino}] = c.allocated(st.Ino)
	for _, o := range c.allocated(st.Ino) {
		if !c.readers[cached{c.node, o}] && !slices.ContainsFunc(c.locks[o], func(l lock) bool { return l.node == c.node }) {
			c.costs.glimpses++
			c.readers[cached{c.node, o}] = len(c.locks[o]) == 0
		}
	}
	return st, nil
}

func (c client) SetAccessTime(fd int, _ unix.Timespec) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.costs.mds++
	c.changed[inodeAt{c.node, stat(procPath(fd)).Ino}] = true
	return nil
}

func (c client) WriteBack(fd int) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.lose[c.node]; err != 0 {
		delete(c.lose, c.node)
		return err
	}
	ino := stat(procPath(fd)).Ino
	for pages := range c.dirty {
		if pages.node == c.node && pages.ino == ino {
			delete(c.dirty, pages)
			c.received[pages.object] = true
		}
	}
	return nil
}

// Fsync syncs every object that the client knows of, whoever wrote it, and the inode if the client changed that.
func (c client) Fsync(fd int) error {
	err := c.WriteBack(fd)
	c.mu.Lock()
	defer c.mu.Unlock()
	at := inodeAt{c.node, stat(procPath(fd)).Ino}
	if c.changed[at] {
		c.costs.mds++
		delete(c.changed, at)
		delete(c.unborn, at.ino)
	}
	for _, o := range c.known[at] {
		c.costs.syncs++
		delete(c.received, o)
	}
	return err
}
