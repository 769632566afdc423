package layout_test

import (
	"fmt"

	"github.com/lexfs/lexfs/layout"
)

// A rank holds columns 4 to 7 of an array of 8 by 3 doubles. Its block is three runs of the file.
func ExampleBox() {
	view, _ := layout.Box([]int64{8, 3}, []int64{4, 0}, []int64{4, 3}, 8)
	view.Walk(0, view.Len(), func(s layout.Stride) { fmt.Printf("%+v\n", s) })
	// Output: {Off:32 Len:32 Step:64 Count:3}
}

// A write is cut into one fragment for each extent, and the placement names the node that gets it.
func ExampleCutter() {
	const extent, nodes = 4096, 2
	view, _ := layout.Box([]int64{128, 12}, []int64{0, 0}, []int64{32, 12}, 8)
	placement := layout.Striped(extent, nodes, 0, nil)
	var cutter layout.Cutter
	for _, f := range cutter.Cut(view, 0, view.Len(), extent) {
		fmt.Printf("%d bytes in %d runs go to node %d\n", f.Len, f.Runs[0].Count, placement.Owner(f.Extent))
	}
	// Output:
	// 1024 bytes in 4 runs go to node 0
	// 1024 bytes in 4 runs go to node 1
	// 1024 bytes in 4 runs go to node 0
}

func ExampleLearner() {
	var learner layout.Learner
	for _, off := range []int64{100, 1100, 2100} {
		learner.Observe(off, 10)
	}
	pattern, next := learner.Next()
	pattern.Walk(next, 10, func(s layout.Stride) { fmt.Println("the next call is expected at", s.Off) })
	// Output: the next call is expected at 3100
}

func ExampleBestGrid() {
	fmt.Println(layout.BestGrid([]int64{32, 32, 32, 64}, 16))
	// Output: [2 2 2 2] <nil>
}
