// Package watch finds out when a job has its files open for writing. It uses inotify, which needs no
// privileges, works alike on any filesystem, and costs the job nothing for each write. It sees only this
// machine's processes, so each node has a watcher and [Merge] joins their logs.
package watch

import (
	"encoding/binary"
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const events = unix.IN_OPEN | unix.IN_CLOSE | unix.IN_CREATE | unix.IN_MOVE | unix.IN_ONLYDIR | unix.IN_DONT_FOLLOW

// Watcher follows one tree of directories, which it may see at several roots.
type Watcher struct {
	roots   []string
	fd      int
	file    *os.File // the same descriptor, for waiting
	began   time.Time
	stopped chan struct{}

	dirs    map[int32]dir
	opened  map[string]opening
	leaving map[uint32]string // the old names of renames, by inotify's cookie
	log     Log
}

type dir struct {
	name  string
	since time.Duration
}

// opening is the first of the opens that came with no close between them. They cannot be counted against
// the closes, because inotify folds equal events into one.
type opening struct {
	at     time.Duration
	closed bool
}

// Start begins to watch. If the kernel refuses, the log will say that it is not whole.
func Start(roots []string) *Watcher {
	w := &Watcher{roots: roots, began: time.Now(), stopped: make(chan struct{}),
		dirs: map[int32]dir{}, opened: map[string]opening{}, leaving: map[uint32]string{}}
	var err error
	if w.fd, err = unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK); err != nil {
		w.log.Lost = true
		return w
	}
	w.file = os.NewFile(uintptr(w.fd), "inotify")
	w.add(".", 0)
	go func() {
		defer close(w.stopped)
		w.follow(w.file.Read)
	}()
	return w
}

// Stop returns what has happened since Start.
func (w *Watcher) Stop() Log {
	if w.file == nil {
		return w.log
	}
	defer w.file.Close()
	_ = w.file.SetReadDeadline(time.Now()) // an inotify descriptor always takes one
	<-w.stopped
	w.follow(func(p []byte) (int, error) { return unix.Read(w.fd, p) })
	return w.log
}

// add watches a directory and all under it.
func (w *Watcher) add(name string, now time.Duration) {
	_ = fs.WalkDir(os.DirFS(w.roots[0]), name, func(name string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() {
			return nil //nolint:nilerr // the job may have removed it already
		}
		for _, root := range w.roots {
			// The slash follows a root that is a link.
			wd, err := unix.InotifyAddWatch(w.fd, filepath.Join(root, name)+"/", events)
			if err != nil {
				w.log.Lost = w.log.Lost || !errors.Is(err, unix.ENOENT)
				return fs.SkipDir
			}
			w.dirs[int32(wd)] = dir{name, now}
		}
		w.log.Dirs = append(w.log.Dirs, name)
		return nil
	})
}

func (w *Watcher) follow(read func([]byte) (int, error)) {
	for buf := make([]byte, 64<<10); ; {
		n, err := read(buf)
		if err != nil {
			return
		}
		now := time.Since(w.began)
		for p := buf[:n]; len(p) > 0; {
			var e unix.InotifyEvent
			head, _ := binary.Decode(p, binary.NativeEndian, &e) // the kernel gives only whole events
			w.take(e, strings.TrimRight(string(p[head:][:e.Len]), "\x00"), now)
			p = p[head+int(e.Len):]
		}
	}
}

func (w *Watcher) take(e unix.InotifyEvent, base string, now time.Duration) {
	in := w.dirs[e.Wd]
	name := path.Join(in.name, base)
	switch is := func(bits uint32) bool { return e.Mask&bits != 0 }; {
	case is(unix.IN_Q_OVERFLOW):
		w.log.Lost = true
	case is(unix.IN_MOVED_FROM):
		w.leaving[e.Cookie] = name
	case is(unix.IN_MOVED_TO | unix.IN_CREATE):
		if from, ok := w.leaving[e.Cookie]; ok {
			w.log.Events = append(w.log.Events, Event{Name: from, RenamedTo: name, Span: Span{now, now}})
			if o, ok := w.opened[from]; ok {
				w.opened[name] = o
			}
			delete(w.opened, from)
			delete(w.leaving, e.Cookie)
		}
		if is(unix.IN_ISDIR) {
			w.add(name, now)
		}
	case is(unix.IN_ISDIR):
	case is(unix.IN_OPEN):
		if o, ok := w.opened[name]; !ok || o.closed {
			w.opened[name] = opening{at: now}
		}
	case is(unix.IN_CLOSE):
		o, ok := w.opened[name]
		if !ok { // it was opened as soon as its directory had been made
			o.at = in.since
		}
		if w.opened[name] = (opening{o.at, true}); is(unix.IN_CLOSE_WRITE) {
			w.log.Events = append(w.log.Events, Event{Name: name, Span: Span{o.at, now}})
		}
	}
}
