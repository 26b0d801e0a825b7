//! The functions that are out of scope. They exist so that programs load.

use std::ffi::c_int;

use crate::abi::ERR_UNSUPPORTED_OPERATION;
use crate::error::Error;
use crate::handle::Handle;
use crate::raise::raise;

/// A number after a name is the place of its communicator among the arguments, from 0. Each takes
/// one word, and six are in registers whether or not the caller has passed them.
macro_rules! unsupported {
    ($($topic:literal: $($name:ident $(($place:tt))?)*;)*) => {
        $($(unsupported!(@ $topic $name $($place)?);)*)*
    };
    (@ $topic:literal $name:ident 6) => {
        unsupported!(@ $topic $name [a b c d e f g] 6);
    };
    (@ $topic:literal $name:ident $place:literal) => {
        unsupported!(@ $topic $name [a b c d e f] $place);
    };
    (@ $topic:literal $name:ident $([$($word:ident)*] $place:literal)?) => {
        symbols!(concat!("MPI_", stringify!($name)), ($($($word: usize),*)?) -> c_int {
            refuse(stringify!($name), $topic, None $(.or(Some([$($word),*][$place])))?)
        });
    };
}

#[cold]
fn refuse(name: &str, topic: &str, comm: Option<usize>) -> c_int {
    let error = Error::new(ERR_UNSUPPORTED_OPERATION, format!("rankwise doesn't offer {topic}"));
    raise(&format!("MPI_{name}"), error, comm.map(Handle::at))
}

unsupported! {
    "files":
        File_call_errhandler File_close File_create_errhandler File_delete File_get_amode
        File_get_atomicity File_get_byte_offset File_get_errhandler File_get_group File_get_info
        File_get_position File_get_position_shared File_get_size File_get_type_extent
        File_get_type_extent_c File_get_view File_iread File_iread_c File_iread_all File_iread_all_c
        File_iread_at File_iread_at_c File_iread_at_all File_iread_at_all_c File_iread_shared
        File_iread_shared_c File_iwrite File_iwrite_c File_iwrite_all File_iwrite_all_c
        File_iwrite_at File_iwrite_at_c File_iwrite_at_all File_iwrite_at_all_c File_iwrite_shared
        File_iwrite_shared_c File_open(0) File_preallocate File_read File_read_c File_read_all
        File_read_all_c File_read_all_begin File_read_all_begin_c File_read_all_end File_read_at
        File_read_at_c File_read_at_all File_read_at_all_c File_read_at_all_begin
        File_read_at_all_begin_c File_read_at_all_end File_read_ordered File_read_ordered_c
        File_read_ordered_begin File_read_ordered_begin_c File_read_ordered_end File_read_shared
        File_read_shared_c File_seek File_seek_shared File_set_atomicity File_set_errhandler
        File_set_info File_set_size File_set_view File_sync File_write File_write_c File_write_all
        File_write_all_c File_write_all_begin File_write_all_begin_c File_write_all_end
        File_write_at File_write_at_c File_write_at_all File_write_at_all_c File_write_at_all_begin
        File_write_at_all_begin_c File_write_at_all_end File_write_ordered File_write_ordered_c
        File_write_ordered_begin File_write_ordered_begin_c File_write_ordered_end File_write_shared
        File_write_shared_c Register_datarep Register_datarep_c;
    "one-sided windows":
        Accumulate Accumulate_c Compare_and_swap Fetch_and_op Get Get_c Get_accumulate
        Get_accumulate_c Put Put_c Raccumulate Raccumulate_c Rget Rget_c Rget_accumulate
        Rget_accumulate_c Rput Rput_c Win_allocate(3) Win_allocate_c(3) Win_allocate_shared(3)
        Win_allocate_shared_c(3) Win_attach Win_call_errhandler Win_complete Win_create(4)
        Win_create_c(4) Win_create_dynamic(1) Win_create_errhandler Win_create_keyval
        Win_delete_attr Win_detach Win_fence Win_flush Win_flush_all Win_flush_local
        Win_flush_local_all Win_free Win_free_keyval Win_get_attr Win_get_errhandler Win_get_group
        Win_get_info Win_get_name Win_lock Win_lock_all Win_post Win_set_attr Win_set_errhandler
        Win_set_info Win_set_name Win_shared_query Win_shared_query_c Win_start Win_sync Win_test
        Win_unlock Win_unlock_all Win_wait;
    "spawning and connecting":
        Close_port Comm_accept(3) Comm_connect(3) Comm_join Comm_spawn(5) Comm_spawn_multiple(6)
        Lookup_name Open_port Publish_name Unpublish_name;
    "sessions":
        Group_from_session_pset Session_attach_buffer Session_attach_buffer_c
        Session_call_errhandler Session_create_errhandler Session_detach_buffer
        Session_detach_buffer_c Session_finalize Session_flush_buffer Session_get_errhandler
        Session_get_info Session_get_nth_pset Session_get_num_psets Session_get_pset_info
        Session_iflush_buffer Session_init Session_set_errhandler;
    "graph topologies":
        Dist_graph_create(0) Dist_graph_create_adjacent(0) Dist_graph_neighbors(0)
        Dist_graph_neighbors_count(0) Graph_create(0) Graph_get(0) Graph_map(0) Graph_neighbors(0)
        Graph_neighbors_count(0) Graphdims_get(0);
    "partitioned calls":
        Parrived Pready Pready_list Pready_range Precv_init(6) Psend_init(6);
    "the tools interface":
        T_category_changed T_category_get_categories T_category_get_cvars T_category_get_events
        T_category_get_index T_category_get_info T_category_get_num T_category_get_num_events
        T_category_get_pvars T_cvar_get_index T_cvar_get_info T_cvar_get_num T_cvar_handle_alloc
        T_cvar_handle_free T_cvar_read T_cvar_write T_enum_get_info T_enum_get_item
        T_event_callback_get_info T_event_callback_set_info T_event_copy T_event_get_index
        T_event_get_info T_event_get_num T_event_get_source T_event_get_timestamp
        T_event_handle_alloc T_event_handle_free T_event_handle_get_info T_event_handle_set_info
        T_event_read T_event_register_callback T_event_set_dropped_handler T_finalize T_init_thread
        T_pvar_get_index T_pvar_get_info T_pvar_get_num T_pvar_handle_alloc T_pvar_handle_free
        T_pvar_read T_pvar_readreset T_pvar_reset T_pvar_session_create T_pvar_session_free
        T_pvar_start T_pvar_stop T_pvar_write T_source_get_info T_source_get_num
        T_source_get_timestamp;
}
