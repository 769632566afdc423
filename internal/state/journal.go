package state

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
)

const (
	// Room is reserved this far ahead. Syncing an entry then changes no metadata, and a failure can
	// still be recorded when the filesystem is full.
	reserve = 32 << 10

	// A journal is written afresh when it has grown this much beyond twice what it needs.
	slack = 1 << 20

	maxCause = 1000
)

// Journal is one node's record of the files whose home it is. It is safe for concurrent use: callers that
// arrive during one write to disk share the next.
type Journal struct {
	attempt *Attempt
	files   *backing.Dir
	header  header
	births  bool // the filesystem tells when a file was born
	older   Damage

	mu      sync.Mutex
	ledger  ledger
	emptied map[uint64]bool // the inodes in older whose records are withdrawn
	pending []byte
	queued  uint64 // entries so far
	urgent  uint64 // the last of them that must be durable

	stored  atomic.Uint64 // entries that are on disk
	disk    sync.Mutex    // guards the rest; taken before mu
	file    backing.File  // nil once closed
	lock    *os.File
	renewal *time.Timer
	damaged bool // a write has failed, so the file's contents are unknown

	end, size, rewriteAt int64
}

// OpenJournal starts a node's journal of the files in a backing directory.
func (a *Attempt) OpenJournal(files *backing.Dir, node int) (*Journal, error) {
	st, err := a.dir.Stat(".")
	if err != nil {
		return nil, err
	}
	j := &Journal{attempt: a, files: files, ledger: newLedger(), births: birth(files, ".", 0) != 0}
	j.header = header{Format: format, Node: node, Backing: files.Path(), Dir: st.Ino, Writer: self()}
	j.disk.Lock()
	defer j.disk.Unlock()
	if err := j.rewrite(encodeJournal(j.header, j.ledger), reserve); err != nil {
		if j.file != nil {
			err = errors.Join(err, a.dir.Unlink(j.name()), j.release())
		}
		return nil, err
	}
	j.renewal = time.AfterFunc(renewEvery, j.renew)
	return j, nil
}

// Inherit names the files that older attempts have left damaged. It must come before any other call.
func (j *Journal) Inherit(older Damage) { j.older, j.emptied = older, map[uint64]bool{} }

func (j *Journal) name() string { return journalPrefix + strconv.Itoa(j.header.Node) }

// birth tells a file from a later one with the same inode number. It is 0 if the name is not that inode's.
func birth(dir *backing.Dir, name string, ino uint64) (born int64) {
	_ = dir.WithInode(name, func(inode backing.Inode) error { // without it the inode number must do
		if id, err := identify(string(inode)); err == nil && (ino == 0 || id.ino == ino) {
			born = id.birth
		}
		return nil
	})
	return born
}

func (j *Journal) about(verb string, id uint64, name string, ino uint64) entry {
	e := entry{verb: verb, id: id, path: name, ino: ino}
	if j.births {
		e.birth = birth(j.files, name, ino)
	}
	return e
}

// Begin durably records that a file is in flight, or that one in flight has a new path.
func (j *Journal) Begin(id uint64, name string, ino uint64) error {
	return j.record(j.about(verbBegin, id, name, ino), true)
}

// End records that a file is synced. A crash may lose that, which errs on the safe side.
func (j *Journal) End(id uint64) error { return j.record(entry{verb: verbEnd, id: id}, false) }

// Fail records that some of a file's data is lost.
func (j *Journal) Fail(id uint64, name string, ino uint64, cause string) error {
	e := j.about(verbFail, id, name, ino)
	e.cause = cause[:min(len(cause), maxCause)]
	return j.record(e, true)
}

// Interrupt records that a file's writer may not have finished it. Either it is known to have been stopped,
// or it only had the file open when a signal came.
func (j *Journal) Interrupt(id uint64, name string, ino uint64, stopped bool) error {
	e := j.about(verbInterrupt, id, name, ino)
	if stopped {
		e.cause = "its writer was stopped"
	}
	return j.record(e, true)
}

// Forgive withdraws what was recorded only for a signal: the application has outlived that and ended well.
func (j *Journal) Forgive() error { return j.record(entry{verb: verbForgive}, false) }

// Emptied withdraws what was recorded of the contents that a file had before it was truncated to nothing.
func (j *Journal) Emptied(ino uint64) error {
	for _, mark := range j.older[ino] {
		// The mark goes beside the records that it cancels, so that this attempt can leave nothing.
		if f, err := j.attempt.top.Open(mark, os.O_WRONLY|os.O_CREATE, 0o600); err == nil {
			_ = f.Close() // without the mark the file stays suspect, which is no reason to fail its writer
		}
	}
	if len(j.older[ino]) > 0 {
		j.mu.Lock()
		j.emptied[ino] = true
		j.mu.Unlock()
	}
	return j.record(entry{verb: verbEmpty, ino: ino}, false)
}

// Damaged reports whether this attempt has recorded a file as interrupted, or an older one has left any
// record of it.
func (j *Journal) Damaged(ino uint64) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, e := range j.ledger.interrupted {
		if e.ino == ino {
			return true
		}
	}
	return len(j.older[ino]) > 0 && !j.emptied[ino]
}

func (j *Journal) record(e entry, durable bool) error {
	j.mu.Lock()
	if j.ledger.apply(e) {
		j.pending = e.appendTo(j.pending)
		if j.queued++; durable {
			j.urgent = j.queued
		}
	} else if !durable {
		j.mu.Unlock()
		return nil
	}
	mine := j.queued
	j.mu.Unlock()

	if j.stored.Load() >= mine {
		return nil
	}
	j.disk.Lock()
	defer j.disk.Unlock()
	if j.stored.Load() >= mine {
		return nil
	}
	if err := j.store(); err != nil {
		return fmt.Errorf("recording it in %s: %w", j.attempt.Path(), err)
	}
	return nil
}

// store writes every entry that is waiting.
func (j *Journal) store() (err error) {
	if j.file == nil {
		return fs.ErrClosed
	}
	afresh := j.damaged || j.end > j.rewriteAt
	j.mu.Lock()
	batch, upTo, durable := j.pending, j.queued, j.urgent > j.stored.Load()
	j.pending = nil
	var whole []byte
	if afresh {
		whole = encodeJournal(j.header, j.ledger)
	}
	j.mu.Unlock()

	if afresh {
		err = j.rewrite(whole, reserve)
	}
	if !afresh || err != nil && !j.damaged {
		err = j.append(batch, durable)
	}
	if j.damaged = err != nil; !j.damaged {
		j.stored.Store(upTo)
	}
	return err
}

func (j *Journal) append(batch []byte, durable bool) error {
	if _, err := j.file.WriteAt(batch, j.end); err != nil {
		return err
	}
	j.end += int64(len(batch))
	if j.size = max(j.size, j.end); j.size-j.end < reserve/2 {
		n, _ := j.file.WriteAt(make([]byte, reserve), j.size) // on a full filesystem, use up what is left
		j.size += int64(n)
	}
	if !durable {
		return j.file.Flush()
	}
	return datasync(j.file, j.lock)
}

// datasync spares the filesystem a commit of the journal's times, where there is a descriptor to do it with.
func datasync(f backing.File, lock *os.File) error {
	if lock == nil {
		return f.Sync()
	}
	return unix.Fdatasync(int(lock.Fd()))
}

// rewrite replaces the journal at one stroke.
func (j *Journal) rewrite(text []byte, room int) error {
	dir, draft := j.attempt.dir, draftPrefix+j.name()
	f, err := dir.Open(draft, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = f.WriteAt(append(text, make([]byte, room)...), 0)
	if err == nil {
		err = f.Sync()
	}
	lock := hold(f)
	if err == nil {
		err = dir.Rename(draft, j.name(), 0)
	}
	if err != nil {
		_, _, _ = lock.Close(), f.Close(), dir.Unlink(draft) // the first error says more
		return err
	}
	_ = j.release() // all that it held is in the new file
	j.file, j.lock = f, lock
	j.end, j.size = int64(len(text)), int64(len(text)+room)
	j.rewriteAt = 2*j.end + slack
	err = syncNames(dir)
	j.damaged = err != nil
	return err
}

func (j *Journal) release() (err error) {
	if j.lock != nil {
		err = j.lock.Close()
	}
	if j.file != nil {
		err = errors.Join(err, j.file.Close())
	}
	j.file, j.lock = nil, nil
	return err
}

func (j *Journal) renew() {
	j.disk.Lock()
	defer j.disk.Unlock()
	if j.file != nil {
		now := unix.Timespec{Nsec: unix.UTIME_NOW}
		_ = j.file.Inode().SetTimes(now, now) // the lease outlasts several failures
		j.renewal.Reset(renewEvery)
	}
}

// Close removes the journal, unless it holds the record of a file that may be damaged. That of a failed
// job stays too: it tells Clean that the job's partial files are a dead one's.
func (j *Journal) Close(failed bool) error {
	j.disk.Lock()
	defer j.disk.Unlock()
	if j.file == nil {
		return nil
	}
	j.renewal.Stop()
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, entries := range []map[uint64]entry{j.ledger.inFlight, j.ledger.failed, j.ledger.interrupted} {
		maps.DeleteFunc(entries, func(_ uint64, e entry) bool { return j.discarded(e.path) })
	}
	if j.ledger.len() == 0 && !failed {
		// Closed first, or NFS would keep it under another name.
		return errors.Join(j.release(), unlessGone(j.attempt.dir.Unlink(j.name())))
	}
	j.header.Closed = true
	err := j.rewrite(encodeJournal(j.header, j.ledger), 0)
	if !j.damaged {
		err = nil // the old file says the same at more length
	}
	return errors.Join(err, j.release())
}

// discarded reports a hidden file that is gone. A visible one may only have been renamed.
func (j *Journal) discarded(name string) bool {
	if !strings.HasPrefix(path.Base(name), jobPrefix) {
		return false
	}
	_, err := j.files.Stat(name)
	return errors.Is(err, fs.ErrNotExist)
}
