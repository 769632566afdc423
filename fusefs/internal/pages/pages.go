// Package pages keeps the kernel's copy of an open file true: its pages, and its size.
//
// The kernel allows a shared mapping only of a descriptor that reads through the page cache. It also uses
// its pages and its last known size for sendfile, splice and copy_file_range, whatever the descriptor.
//
//   - Before each read(2) through the page cache, the kernel asks for the file's attributes. That is when
//     Check drops the pages, unless nobody has written since they were read. So read sees every write.
//   - Before a fault or a copy it asks nothing. So when a writer closes, syncs or truncates, Changed drops
//     the pages on every node, before the writer's call returns.
//
// Three facts about the kernel shape the rest. Dropping pages waits for those that are being read, so no read
// may wait for a refresh. The only way to raise its size unasked is to store the file's last byte, and
// nothing lowers it but a short read or an answer with attributes. And it ignores the attributes in any
// answer that a notification has overtaken, so pages are dropped only if there are any.
//
// Inode.refreshing is held across reads of the file. Cache.mu and Inode.mu are taken alone.
package pages

import (
	"os"
	"sync"
	"sync/atomic"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// streamed is how much read(2) may leave in the page cache. Each descriptor has pages of its own, so ranks
// that all read one large input would otherwise fill the node's memory.
const streamed = 8 << 20

// few is how many copies of one file are refreshed although the kernel may never use them. The ranks of a job
// that all update one file would otherwise each refresh all the others.
const few = 8

// Kernel takes notifications. They fail only for an inode or a mount that has gone, which has no pages.
type Kernel interface {
	InodeNotify(inode uint64, off, length int64) fuse.Status
	InodeNotifyStoreCache(inode uint64, off int64, data []byte) fuse.Status
}

// File is an open file, as its descriptor reads it.
type File interface {
	// Lease reports whether nobody is writing. While that holds and the version is the same, so are the bytes.
	Lease() (version uint64, quiet bool)
	Size() (int64, error)
	ReadAt(p []byte, off int64) (int, error)
}

// Inode is what is known of one inode in the kernel, which several open files may share.
type Inode struct {
	largest atomic.Int64 // its size is at most this
	filled  atomic.Int64 // bytes read into pages since they were last dropped
	paged   atomic.Bool  // one of its copies follows the file, so it may have pages

	// refreshing guards its copies. They share their pages, so none may answer while another is dropping them.
	refreshing sync.Mutex

	mu       sync.Mutex
	refusals uint64
	from, to int64          // the refused reads since the pages were last dropped lie between these
	stored   map[int64]bool // the offsets of the pages in which a last byte has been stored since then
}

// Refuses reports whether a read into pages that lies wholly past the end of the file is to fail.
//
// The kernel takes a short read for the end of the file, but of several it heeds only the first to be answered,
// and the others leave pages of zeros before that end. So reading ahead must fail there. If the kernel really
// needs one of those pages it asks again, for that page alone. A page that holds a stored byte is never read
// ahead, so the kernel asks for it only once.
func (n *Inode) Refuses(off int64, length int) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	if length <= os.Getpagesize() && (n.from <= off && off < n.to || n.stored[off]) {
		return false
	}
	if n.to == 0 || off < n.from {
		n.from = off
	}
	n.to = max(n.to, off+int64(length))
	n.refusals++
	return true
}

func (n *Inode) noteStored(off int64) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.stored == nil {
		n.stored = map[int64]bool{}
	}
	n.stored[off-off%int64(os.Getpagesize())] = true
}

// Told notes a size that the kernel is about to be given.
func (n *Inode) Told(size int64) {
	for old := n.largest.Load(); old < size && !n.largest.CompareAndSwap(old, size); old = n.largest.Load() {
	}
}

// Filled counts bytes that the kernel is reading into pages.
func (n *Inode) Filled(bytes int) { n.filled.Add(int64(bytes)) }

// Cache knows the open files of one mount.
type Cache struct {
	Kernel Kernel

	mu      sync.Mutex
	copies  map[uint64]map[*Copy]struct{} // by the backing's inode number
	retimed atomic.Uint32
}

// Copy is what the kernel may hold for one open file.
type Copy struct {
	cache   *Cache
	file    File
	ino, id uint64 // the backing's number for the inode, and the kernel's
	inode   *Inode
	cached  bool // read(2) goes through the page cache
	follows atomic.Bool

	// Guarded by inode.refreshing.
	closed   bool
	notified bool      // a notification may have overtaken the next answer
	lowered  int64     // the size that the last answer was to take back, or 0
	valid    uint64    // 1 + the version of the lease under which the pages were read, or 0
	attr     fuse.Attr // as of that version
}

// Open begins to look after a file.
func (c *Cache) Open(file File, ino, id uint64, inode *Inode, cached bool) *Copy {
	k := &Copy{cache: c, file: file, ino: ino, id: id, inode: inode, cached: cached}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.copies == nil {
		c.copies = map[uint64]map[*Copy]struct{}{}
	}
	if c.copies[ino] == nil {
		c.copies[ino] = map[*Copy]struct{}{}
	}
	c.copies[ino][k] = struct{}{}
	return k
}

// Close returns once the file is no longer in use here.
func (k *Copy) Close() {
	c := k.cache
	c.mu.Lock()
	if delete(c.copies[k.ino], k); len(c.copies[k.ino]) == 0 {
		delete(c.copies, k.ino)
	}
	c.mu.Unlock()
	k.inode.refreshing.Lock()
	defer k.inode.refreshing.Unlock()
	k.closed = true
}

// Follow has the copy refreshed at every change, and reports whether that is new.
func (k *Copy) Follow() bool {
	k.inode.paged.Store(true)
	return !k.follows.Swap(true)
}

// Changed is for a change that the file's home tells of.
func (c *Cache) Changed(ino uint64) {
	c.refresh(ino, func(k *Copy, few bool) bool { return few || k.follows.Load() })
}

// Published is for a close or a sync on this node, by a writer whose own copy may be nil. The home tells of
// it only if a copy follows the file.
func (c *Cache) Published(ino uint64, writer *Copy) {
	c.refresh(ino, func(k *Copy, few bool) bool { return few && k != writer && !k.follows.Load() })
}

func (c *Cache) refresh(ino uint64, due func(k *Copy, few bool) bool) {
	var all sync.WaitGroup
	c.mu.Lock()
	for k := range c.copies[ino] {
		if due(k, len(c.copies[ino]) <= few) {
			all.Go(k.Refresh)
		}
	}
	c.mu.Unlock()
	all.Wait()
}

// Retime gives attributes a time that the kernel has not seen, which makes it drop the file's pages.
func (c *Cache) Retime(attr *fuse.Attr) {
	attr.Mtimensec = (attr.Mtimensec + 1 + c.retimed.Add(1)%1e6) % 1e9
}

// Refresh drops the pages, and gives the kernel the file's present size if that has grown.
func (k *Copy) Refresh() {
	k.inode.refreshing.Lock()
	defer k.inode.refreshing.Unlock()
	if k.closed {
		return
	}
	k.inode.Told(k.lowered)  // the last answer may not have arrived yet
	size, _ := k.file.Size() // after an error the kernel's next read fails too
	if k.refresh(size) != nil {
		_ = k.refresh(size) // the error may have been a passing one, and nobody is there to be told of it
	}
	k.notified = true
}

// Resize refreshes a copy whose size has changed since the lookup that came before its open.
func (k *Copy) Resize() {
	if size, err := k.file.Size(); err == nil && size > k.inode.largest.Load() {
		k.Refresh()
	}
}

func (k *Copy) refresh(size int64) (err error) {
	last, known := []byte{0}, size > 0
	// The byte shows until the pages are dropped, but only in a page that is read or that it fills.
	fills := size%int64(os.Getpagesize()) == 1
	if known && (fills || k.inode.paged.Load()) {
		var n int
		n, err = k.file.ReadAt(last, size-1)
		known = n == 1
	}
	if known {
		k.inode.Told(size)
		k.inode.noteStored(size - 1)
		k.cache.Kernel.InodeNotifyStoreCache(k.id, size-1, last)
	}
	if fills || k.inode.filled.Load() > 0 {
		k.drop()
	}
	return err
}

func (k *Copy) drop() {
	n := k.inode
	n.filled.Store(0)
	n.mu.Lock()
	before := n.refusals
	n.mu.Unlock()
	k.cache.Kernel.InodeNotify(k.id, 0, 0)
	n.mu.Lock()
	defer n.mu.Unlock()
	n.stored = nil
	if n.refusals == before { // otherwise the kernel may be about to ask again
		n.from, n.to = 0, 0
	}
}

// Forget is for a file that reads differently although nobody wrote it, as it does through a new view.
func (k *Copy) Forget() {
	k.inode.refreshing.Lock()
	defer k.inode.refreshing.Unlock()
	k.valid = 0
}

// Check answers the request for attributes that comes before a read or a seek. If the file may have changed
// since the last one, it calls stat to fill in attr.
func (k *Copy) Check(attr *fuse.Attr, stat func() error) error {
	k.inode.refreshing.Lock()
	defer k.inode.refreshing.Unlock()
	version, quiet := k.file.Lease()
	if k.cached && quiet && k.valid == version+1 && !k.notified {
		if k.inode.filled.Load() >= streamed {
			k.drop()
		}
		*attr = k.attr
		return nil
	}
	if err := stat(); err != nil {
		return err
	}
	k.valid, k.lowered = 0, 0
	switch size := int64(attr.Size); {
	case size < k.inode.largest.Load():
		// This answer must count, so no notification may precede it. If one has, the next answer tries again.
		if !k.notified {
			k.lowered = k.inode.largest.Swap(size)
		}
		k.cache.Retime(attr)
		quiet = false
	case k.notified || k.cached && k.inode.filled.Load() > 0:
		if err := k.refresh(size); err != nil { // the read would stop at the old size
			return err
		}
	}
	k.inode.Told(int64(attr.Size))
	if k.notified = false; quiet {
		k.valid, k.attr = version+1, *attr
	}
	return nil
}
