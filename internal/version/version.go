// Package version says which build of lexfs this is.
package version

import (
	"runtime/debug"
	"strings"
)

// release is set by the Makefile through the linker.
var release string

// String is the release, or what the go command recorded of the checkout.
// The daemons of one job must agree on it.
func String() string {
	if release != "" {
		return release
	}
	if info, ok := debug.ReadBuildInfo(); ok && strings.HasPrefix(info.Main.Version, "v") {
		return info.Main.Version[1:]
	}
	return "devel"
}
