package mounts

import (
	"errors"
	"os"
	"testing"
)

func TestResolve(t *testing.T) {
	top := Resolve(t.TempDir())
	if err := errors.Join(os.MkdirAll(top+"/a/b", 0o755), os.Symlink("a/b", top+"/link"),
		os.Symlink("link/absent", top+"/dangling"), os.Symlink("loop", top+"/loop")); err != nil {
		t.Fatal(err)
	}
	t.Chdir(top + "/link")
	for name, want := range map[string]string{
		".": top + "/a/b", "..": top + "/a", "../{node}/": top + "/a/{node}", "/": "/",
		top + "/link/../new": top + "/a/new", top + "/dangling": top + "/a/b/absent", top + "/loop": top + "/loop",
	} {
		if got := Resolve(name); got != want {
			t.Errorf("%s resolves to %s, want %s", name, got, want)
		}
	}
}
