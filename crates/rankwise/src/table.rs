/// Gives `$each` a line for each collective that has a form on streams and one as an operation.
///
/// A line has the name, whether it reduces, its buffers, any counts, the collective, and any root.
macro_rules! each_collective {
    ($each:ident) => {
        $each!(all_reduce, reducing [buffer] [] AllReduce);
        $each!(all_reduce_into, reducing [input output] [] AllReduce);
        $each!(reduce, reducing [buffer] [] Reduce root);
        $each!(reduce_into, reducing [input output] [] Reduce root);
        $each!(broadcast, moving [buffer] [] Broadcast root);
        $each!(broadcast_into, moving [input output] [] Broadcast root);
        $each!(scan, reducing [buffer] [] Scan);
        $each!(scan_into, reducing [input output] [] Scan);
        $each!(exclusive_scan, reducing [buffer] [] ExclusiveScan);
        $each!(exclusive_scan_into, reducing [input output] [] ExclusiveScan);

        $each!(all_gather, moving [input output] [] AllGather);
        $each!(all_gather_in_place, moving [buffer] [] AllGather);
        $each!(reduce_scatter, reducing [input output] [] ReduceScatter);
        $each!(reduce_scatter_in_place, reducing [buffer] [] ReduceScatter);
        $each!(all_to_all, moving [input output] [] AllToAll);
        $each!(all_to_all_in_place, moving [buffer] [] AllToAll);
        $each!(gather, moving [input output] [] Gather root);
        $each!(gather_in_place, moving [buffer] [] Gather root);
        $each!(scatter, moving [input output] [] Scatter root);
        $each!(scatter_in_place, moving [buffer] [] Scatter root);

        $each!(all_gather_v, moving [input output] [counts] AllGather);
        $each!(all_gather_v_in_place, moving [buffer] [counts] AllGather);
        $each!(reduce_scatter_v, reducing [input output] [counts] ReduceScatter);
        $each!(reduce_scatter_v_in_place, reducing [buffer] [counts] ReduceScatter);
        $each!(all_to_all_v_in_place, moving [buffer] [counts] AllToAll);
        $each!(gather_v, moving [input output] [counts] Gather root);
        $each!(gather_v_in_place, moving [buffer] [counts] Gather root);
        $each!(scatter_v, moving [input output] [counts] Scatter root);
        $each!(scatter_v_in_place, moving [buffer] [counts] Scatter root);
    };
}

pub(crate) use each_collective;
